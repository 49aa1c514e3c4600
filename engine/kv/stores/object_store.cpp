#include "base/units.hpp"
#include "engine/kv/stores/block_format.hpp"
#include "engine/kv/stores/bucket_janitor.hpp"
#include "engine/kv/stores/chain_search.hpp"
#include "engine/kv/stores/stores.hpp"

namespace dynamo {
namespace {

using lane = s3_series::lane;
using verb = s3_request::verb;

/// A batch that is being read or written.
struct transfer {
  block_medium::batch blocks;
  block_medium::completion done;
  std::vector<block_header> headers = std::vector<block_header>(blocks.size());
  std::size_t written = 0;
  std::vector<block_hash> damaged;

  int unwritten() const { return static_cast<int>(blocks.size() - written); }
};

class object_medium final : public block_medium {
public:
  object_medium(block_format format, const bucket_url& url, std::uint64_t cap_bytes, s3_settings settings)
      : format_{std::move(format)},
        folder_url_{url.bucket + "/" + url.prefix + format_.folder() + "/"},
        janitor_{client_, url, cap_bytes, format_.stored_bytes()},
        client_{std::move(settings)} {
    client_.post([this] { janitor_.sweep(); });
  }

  void read(batch blocks, completion done) override {
    const auto job = std::make_shared<transfer>(transfer{std::move(blocks), std::move(done)});
    client_.send({.way = lane::reads,
                  .count = static_cast<int>(job->blocks.size()),
                  .make = [this, job](std::size_t index) { return request_for(verb::get, *job, index); },
                  .check = [this, job](std::size_t index, const s3_reply& reply) { return check(*job, index, reply); },
                  .done = [this, job](const transfer_result& result) { end_read(job, result); }});
  }

  void write(batch blocks, completion done) override {
    client_.post([this, job = std::make_shared<transfer>(transfer{std::move(blocks), std::move(done)})] {
      write_rest(job, absl::OkStatus());
    });
  }

  void find(const std::vector<block_hash>& chain, const completion& done) override {
    probe(std::make_shared<chain_search>(chain, s3_client::lane_width), done);
  }

private:
  std::string url_of(const block_hash& hash) const { return folder_url_ + block_name(hash); }

  s3_request request_for(verb method, transfer& job, std::size_t index) const {
    const auto& block = job.blocks[index];
    if (method == verb::put)
      job.headers[index] = format_.header_of(block);
    return {method, url_of(block.hash), {job.headers[index], format_.bytes_of(block)}};
  }

  absl::Status check(transfer& job, std::size_t index, const s3_reply& reply) const {
    const auto& block = job.blocks[index];
    auto status = format_.check(block, job.headers[index], reply.size, url_of(block.hash));
    if (!status.ok())
      job.damaged.push_back(block.hash);
    return status;
  }

  /// Deletes what was damaged before the caller hears of it, and can write it anew.
  void end_read(const std::shared_ptr<transfer>& job, const transfer_result& result) {
    if (job->damaged.empty()) {
      job->done(result);
      return;
    }
    client_.send(
        {.way = lane::reads,
         .count = static_cast<int>(job->damaged.size()),
         .make = [this, job](std::size_t index) { return s3_request{verb::remove, url_of(job->damaged[index])}; },
         .done = [job, result](const transfer_result& /*deleted*/) { job->done(result); }});
  }

  void write_rest(const std::shared_ptr<transfer>& job, const absl::Status& so_far) {
    if (!so_far.ok() || job->unwritten() == 0) {
      job->done({static_cast<int>(job->written), so_far});
      return;
    }
    janitor_.reserve(job->unwritten(), [this, job](const absl::StatusOr<int>& granted) {
      if (granted.ok())
        write_some(job, *granted);
      else
        write_rest(job, granted.status());
    });
  }

  void write_some(const std::shared_ptr<transfer>& job, int count) {
    const auto make = [this, job](std::size_t index) { return request_for(verb::put, *job, job->written + index); };
    const auto done = [this, job, count](const transfer_result& result) {
      job->written += static_cast<std::size_t>(result.blocks);
      janitor_.settle(count);
      write_rest(job, result.status);
    };
    client_.send({.way = lane::writes, .count = count, .make = make, .done = done});
  }

  void probe(const std::shared_ptr<chain_search>& search, const completion& done) {
    const auto make = [this, search](std::size_t index) {
      return s3_request{verb::head, url_of(search->probe(index))};
    };
    const auto learn = [this, search, done](const transfer_result& result) {
      search->learn(result);
      if (search->probe_count() > 0)
        probe(search, done);
      else
        done(search->result());
    };
    client_.send({.way = lane::finds, .count = search->probe_count(), .make = make, .done = learn});
  }

  const block_format format_;
  const std::string folder_url_;
  bucket_janitor janitor_;
  s3_client client_;  // Ends first, as its thread uses the rest.
};

}  // namespace

absl::StatusOr<std::unique_ptr<block_medium>> open_object_store(const pb::TierSettings& settings,
                                                                const host_blocks& blocks) {
  block_format format{blocks};
  if (settings.object_bytes() < format.stored_bytes())
    return invalid("an object_cache of {} is too small for one block, which takes {}",
                   format_bytes(settings.object_bytes()), format_bytes(format.stored_bytes()));
  DYNAMO_ASSIGN_OR_RETURN(auto url, parse_bucket_url(settings.object_url()));
  // Spares the sweeps whatever else the bucket holds.
  url.prefix += "kv-blocks/";
  DYNAMO_ASSIGN_OR_RETURN(auto access, s3_settings_from_environment(settings.object_region()));
  return std::make_unique<object_medium>(std::move(format), url, settings.object_bytes(), std::move(access));
}

}  // namespace dynamo
