// The input is a graph file.
#include <algorithm>

#include "graph/file/validate.hpp"
#include "media/processor.hpp"
#include "support.hpp"
#include "text/utf8.hpp"

namespace dynamo {

/// In place of the real one, which would bring in the image codecs. No input names a model's folder.
absl::StatusOr<std::shared_ptr<const media::image_processor>> media::image_processor::load(
    const std::filesystem::path& /*folder*/) {
  return nullptr;
}

namespace {

/// An error goes to a terminal, whatever the file held.
void check_graph_error(const absl::Status& status) {
  const auto message = message_of(status);
  DYNAMO_ASSERT(!message.empty() && is_utf8(message));
  DYNAMO_ASSERT(std::ranges::none_of(message, [](unsigned char c) { return c < ' '; }));
}

void fuzz_graph(std::string_view input) {
  const auto written = graph_file::parse_description(input, "graph.yaml");
  if (!written.ok())
    return check_graph_error(written.status());
  const auto graph = graph_file::validate(*written);
  if (!graph.ok())
    return check_graph_error(graph.status());
  pb::GraphSpec received;
  DYNAMO_ASSERT(received.ParseFromString(graph->spec().SerializeAsString()));
}

}  // namespace
}  // namespace dynamo

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dynamo::fuzz_graph(dynamo::fuzz::text_of(data, size));
  return 0;
}
