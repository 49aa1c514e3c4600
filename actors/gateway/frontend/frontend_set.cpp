#include "actors/gateway/frontend/frontend_set.hpp"

#include <fmt/format.h>

namespace dynamo {

frontend_set::frontend_set(std::shared_ptr<const model_catalog> catalog, dispatcher& graph)
    : catalog_{std::move(catalog)}, graph_{graph} {
  for (const auto& entry : catalog_->entries)
    frontends_.push_back(std::make_shared<const frontend>(*catalog_, entry, graph));
}

absl::StatusOr<std::shared_ptr<const frontend>> frontend_set::find(std::string_view name) const {
  std::vector<std::string_view> served;
  for (const auto& each : frontends_) {
    if (name.empty() || name == each->name())
      return each;
    served.emplace_back(each->name());
  }
  return blame("model", make_error(absl::StatusCode::kNotFound, "the model {} does not exist; this server has '{}'",
                                   excerpt(name), fmt::join(served, "', '")));
}

absl::Status frontend_set::can_serve() const {
  absl::Status first_reason;
  for (const auto& entry : catalog_->entries) {
    auto status = graph_.can_serve(entry.model.key());
    if (status.ok())
      return status;
    first_reason.Update(status);
  }
  return first_reason;
}

}  // namespace dynamo
