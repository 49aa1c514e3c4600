#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

/// A test without arguments. `Predicate` is a member of value, or a function of one.
template <auto Predicate>
value plain(const value& subject, const arguments& given) {
  given.expect_none();
  return std::invoke(Predicate, subject);
}

template <kind Wanted>
bool is_a(const value& subject) {
  return subject.is(Wanted);
}

template <bool Wanted>
bool is_boolean(const value& subject) {
  return subject.same_as(Wanted);
}

template <casing Wanted>
bool is_in_case(const value& subject) {
  return has_case(to_string(subject).text(), Wanted);
}

template <int Wanted>
bool has_parity(const value& subject) {
  return equal(apply(operation::modulo, subject, 2), Wanted);
}

bool is_defined(const value& subject) {
  return !subject.is(kind::undefined);
}

/// Jinja asks only for a length and subscripts, which dicts and undefined values have too.
bool is_sequence(const value& subject) {
  return subject.is_indexable() || subject.is(kind::dict) || subject.is(kind::undefined);
}

bool is_callable(const value& subject) {
  return subject.is(kind::undefined) || (subject.is(kind::object) && subject.target().is_callable());
}

template <builtin (*Find)(std::string_view)>
bool is_known(const value& name) {
  return name.is(kind::string) && Find(name.text());
}

template <operation Op>
value compares(const value& subject, const arguments& given) {
  return apply(Op, subject, given.bind_one({Op == operation::in ? "seq" : "other"}));
}

value is_divisible(const value& subject, const arguments& given) {
  return equal(apply(operation::modulo, subject, given.bind_one({"num"})), 0);
}

value is_same(const value& subject, const arguments& given) {
  return subject.same_as(given.bind_one({"other"}));
}

constexpr named_builtin tests[] = {
    {"defined", plain<is_defined>},
    {"undefined", plain<is_a<kind::undefined>>},
    {"none", plain<is_a<kind::none>>},
    {"boolean", plain<is_a<kind::boolean>>},
    {"integer", plain<is_a<kind::integer>>},
    {"float", plain<is_a<kind::real>>},
    {"string", plain<is_a<kind::string>>},
    {"mapping", plain<is_a<kind::dict>>},
    {"number", plain<&value::is_number>},
    {"iterable", plain<&value::is_iterable>},
    {"escaped", plain<&value::is_markup>},
    {"sequence", plain<is_sequence>},
    {"callable", plain<is_callable>},
    {"true", plain<is_boolean<true>>},
    {"false", plain<is_boolean<false>>},
    {"lower", plain<is_in_case<casing::lower>>},
    {"upper", plain<is_in_case<casing::upper>>},
    {"even", plain<has_parity<0>>},
    {"odd", plain<has_parity<1>>},
    {"filter", plain<is_known<find_filter>>},
    {"test", plain<is_known<find_test>>},
    {"divisibleby", is_divisible},
    {"sameas", is_same},
    {"in", compares<operation::in>},
    {"==", compares<operation::equal>},
    {"eq", compares<operation::equal>},
    {"equalto", compares<operation::equal>},
    {"!=", compares<operation::not_equal>},
    {"ne", compares<operation::not_equal>},
    {"<", compares<operation::less>},
    {"lt", compares<operation::less>},
    {"lessthan", compares<operation::less>},
    {"<=", compares<operation::less_equal>},
    {"le", compares<operation::less_equal>},
    {">", compares<operation::greater>},
    {"gt", compares<operation::greater>},
    {"greaterthan", compares<operation::greater>},
    {">=", compares<operation::greater_equal>},
    {"ge", compares<operation::greater_equal>},
};

}  // namespace

builtin find_test(std::string_view name) {
  return find_in(tests, name);
}

}  // namespace dynamo::jinja
