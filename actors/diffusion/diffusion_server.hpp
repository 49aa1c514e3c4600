#pragma once

#include <string>
#include <vector>

#include "actors/external/server_kind.hpp"
#include "transport/proto/diffusion.pb.h"

namespace dynamo::external {

/// A video job as its server shows it.
struct remote_video {
  std::string id;
  pb::Video::Status status = pb::Video::QUEUED;
  std::uint32_t percent = 0;
  std::string failure;
};

/// OpenAI's image and video routes, as each engine has them. What cannot be read is kDataLoss.
class diffusion_server final : public server_kind {
public:
  explicit diffusion_server(pb::Engine engine) : engine_{engine} {}

  std::string name() const override;
  std::string health_path() const override { return engine_ == pb::OPENAI ? "/v1/models" : "/health"; }
  std::vector<web::request> questions(const expectation& wanted) const override;
  absl::StatusOr<engine_facts> identify(std::span<const web::reply> answers, const expectation& wanted) const override;

  /// Refuses what the engine would drop.
  absl::StatusOr<web::request> request_for(const pb::MediaOrder& order, const engine_facts& facts) const;

  static absl::StatusOr<std::vector<std::string>> read_images(const std::string& body, std::size_t count);
  static absl::StatusOr<remote_video> read_video(const std::string& body);

private:
  pb::Engine engine_;
};

}  // namespace dynamo::external
