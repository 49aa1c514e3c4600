#include "text/jinja/objects.hpp"

#include <algorithm>
#include <limits>

namespace dynamo::jinja {
namespace {

class function final : public object {
public:
  function(std::function<value(const arguments&)> body, int captured_depth)
      : object{captured_depth + 1}, body_{std::move(body)} {}

  std::string_view type_name() const override { return "function"; }
  bool is_callable() const override { return true; }
  value call(const arguments& given) const override { return body_(given); }

private:
  std::function<value(const arguments&)> body_;
};

std::shared_ptr<loop_state> running(const std::weak_ptr<loop_state>& state) {
  auto locked = state.lock();
  if (!locked)
    fail("using 'loop' after its loop has ended is not supported");
  return locked;
}

}  // namespace

const value* arguments::find(std::string_view name) const {
  budget::spend(named.size());
  for (const auto& [key, item] : named)
    if (key.text() == name)
      return &item;
  return nullptr;
}

void arguments::bind(std::span<const parameter> parameters, std::span<value> values) const {
  if (positional.size() > parameters.size())
    fail("'{}' takes at most {} arguments", callee, parameters.size());
  for (const auto& entry : named) {
    const auto open = parameters.subspan(positional.size());
    if (std::none_of(open.begin(), open.end(), [&](const parameter& p) { return p.name == entry.first.text(); }))
      fail("'{}' got the unexpected argument '{:.64}'", callee, entry.first.text());
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto* given = i < positional.size() ? &positional[i] : find(parameters[i].name);
    if (!given && !parameters[i].fallback)
      fail("'{}' needs the argument '{}'", callee, parameters[i].name);
    values[i] = given ? *given : *parameters[i].fallback;
  }
}

value make_function(std::function<value(const arguments&)> body, int depth) {
  return {std::make_shared<function>(std::move(body), depth)};
}

value make_unsupported(const value& name) {
  return make_function([name](const arguments& /*given*/) -> value { fail("'{}' is not supported", name.text()); });
}

class namespace_owner::instance final : public object {
public:
  explicit instance(dict initial) : attributes{std::move(initial)} {}

  std::string_view type_name() const override { return "namespace"; }

  value attribute(const value& name) const override {
    const auto* found = attributes->find(name);
    return found ? *found : value::undefined(name);
  }

  mutable std::optional<dict> attributes;
};

namespace_owner::~namespace_owner() {
  for (const auto& held : instances_)
    held->attributes.reset();
}

value namespace_owner::make(dict attributes) {
  if (instances_.size() >= next_sweep_size_) {
    std::erase_if(instances_, [](const auto& held) { return held.use_count() == 1; });
    next_sweep_size_ = 2 * instances_.size() + 16;
  }
  return {instances_.emplace_back(std::make_shared<instance>(std::move(attributes)))};
}

void namespace_owner::assign(const value& target, const value& name, value item) {
  const auto* found = target.is(kind::object) ? dynamic_cast<const instance*>(&target.target()) : nullptr;
  if (!found)
    target.fail_as_not("a namespace to assign an attribute to");
  found->attributes->set(name, std::move(item));
}

class loop_state::handle final : public object {
public:
  explicit handle(std::weak_ptr<loop_state> state) : state_{std::move(state)} {}

  std::string_view type_name() const override { return "loop"; }
  bool is_callable() const override { return true; }

  value call(const arguments& given) const override {
    const auto loop = running(state_);
    if (!loop->recurse_)
      fail("only a loop marked 'recursive' can be called");
    return loop->recurse_(given.bind_one({"iterable"}));
  }

  value attribute(const value& key) const override {
    const auto loop = running(state_);
    const auto name = key.text();
    const auto index = loop->index_;
    if (name == "index0" || name == "index")
      return index + (name == "index");
    if (name == "first")
      return index == 0;
    if (name == "last")
      return !loop->reaches(index + 1);
    if (name == "length")
      return loop->length();
    if (name == "revindex0" || name == "revindex")
      return loop->length() - index - (name == "revindex0");
    if (name == "depth0" || name == "depth")
      return loop->level_ + (name == "depth");
    if (name == "previtem" && index > 0)
      return loop->items()[index - 1];
    if (name == "nextitem" && loop->reaches(index + 1))
      return loop->items()[index + 1];
    if (name == "cycle")
      return make_function([state = state_](const arguments& given) { return cycle(*running(state), given); });
    if (name == "changed")
      return make_function([state = state_](const arguments& given) { return changed(*running(state), given); });
    return value::undefined(key);
  }

private:
  static value cycle(const loop_state& loop, const arguments& given) {
    if (given.positional.empty())
      fail("'cycle' needs items to cycle through");
    return given.positional[static_cast<std::size_t>(loop.index_) % given.positional.size()];
  }

  static value changed(loop_state& loop, const arguments& given) {
    const value current{given.positional, kind::tuple};
    return !equal(std::exchange(loop.last_changed_, current), current);
  }

  std::weak_ptr<loop_state> state_;
};

loop_state::loop_state(const value& source, item_filter accepts, recursion recurse, int level)
    : source_{source.iterate()}, accepts_{std::move(accepts)}, recurse_{std::move(recurse)}, level_{level} {}

std::optional<value> loop_state::advance() {
  if (!reaches(index_ + 1))
    return std::nullopt;
  return items()[++index_];
}

value loop_state::variable(const std::shared_ptr<loop_state>& state) {
  return {std::make_shared<handle>(state)};
}

bool loop_state::reaches(std::int64_t index) {
  while (accepts_ && std::ssize(accepted_) <= index && examined_ < source_.items().size()) {
    const auto& candidate = source_.items()[examined_++];
    if (accepts_(candidate)) {
      memory_.grow(sizeof(value));
      accepted_.push_back(candidate);
    }
  }
  return index < std::ssize(items());
}

std::int64_t loop_state::length() {
  reaches(std::numeric_limits<std::int64_t>::max());
  return std::ssize(items());
}

}  // namespace dynamo::jinja
