#include "actors/gateway/gateway_service.hpp"

#include "actors/gateway/scripted_dispatcher.hpp"

namespace dynamo::test {

TEST_CASE("a catalog has the models that its gateway's edges lead to, and reads only what has changed") {
  auto spec = one_model_graph();
  add_node(spec, "", "other", pb::GATEWAY);
  add_node(spec, "other", "guard", pb::STAGE);
  add_node(spec, "guard", "router2", pb::ROUTER);
  add_model(spec, "second", "decode2", "router2");
  const auto first = must(model_catalog::load(spec, spec.nodes(0), nullptr));
  const auto other = must(model_catalog::load(spec, spec.nodes(3), nullptr));
  REQUIRE((first->entries.size() == 1 && other->entries.size() == 1));
  CHECK(other->entries[0].model.name() == "second");
  CHECK((other->has_stages && !first->has_stages));

  CHECK(must(model_catalog::load(spec, spec.nodes(0), first.get()))->entries[0].text == first->entries[0].text);
  spec.mutable_models(0)->set_chat_template("{{ messages }}");
  CHECK(must(model_catalog::load(spec, spec.nodes(0), first.get()))->entries[0].text != first->entries[0].text);
  spec.mutable_models(0)->set_chat_template("{% if %}");
  CHECK_FALSE(model_catalog::load(spec, spec.nodes(0), first.get()).ok());
}

TEST_CASE("a change of the listener is refused by name") {
  const auto spec = one_model_graph();
  const auto service = must(gateway_service::listen(spec, spec.nodes(0), {}, [] { return replica_counts{}; }));
  const std::vector<std::pair<std::string, void (*)(pb::GatewaySettings&)>> changes{
      {"http", [](pb::GatewaySettings& s) { s.set_http(true); }},
      {"host", [](pb::GatewaySettings& s) { s.set_host("::1"); }},
      {"port", [](pb::GatewaySettings& s) { s.set_port(1); }},
      {"max_body", [](pb::GatewaySettings& s) { s.set_max_body_bytes(1); }},
      {"idle_timeout", [](pb::GatewaySettings& s) { s.set_idle_timeout_ms(1); }},
  };
  for (const auto& [key, change] : changes) {
    auto options = gateway_settings();
    change(options);
    CHECK(fails_with(service->prepare(one_model_graph(options)).status(), "gateway." + key + " needs a restart"));
  }
  CHECK(fails_with(service->prepare({}).status(), "renaming the gateway 'gateway'"));

  auto options = gateway_settings();
  options.set_max_choices(1);
  CHECK(must(service->prepare(one_model_graph(options)))->settings.max_choices() == 1);
  CHECK(absl::IsUnavailable(service->text_side("").status()));
}

}  // namespace dynamo::test
