#include "engine/model/safetensors.hpp"

#include <sys/stat.h>

#include <array>
#include <random>

#include "tiny_model.hpp"

namespace dynamo::test {
namespace {

const std::string good_file = safetensors_file(R"({"a":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},)"
                                               R"("b":{"dtype":"I8","shape":[2],"data_offsets":[4,6]}}  )",
                                               "uvwxyz");

absl::Status open_file(const std::string& content) {
  const scratch_folder folder;
  folder.write("model.safetensors", content);
  return open_checkpoint(folder.path()).status();
}

}  // namespace

TEST_CASE("a tensor is read from its place, or reported if its file has shrunk") {
  const scratch_folder folder;
  const auto file = folder.write("model.safetensors", good_file);
  const auto tensors = must(open_checkpoint(folder.path()));
  CHECK((tensors.at("a").type == dtype::f16 && !tensors.at("b").type));
  std::string bytes = "..";
  CHECK(tensors.at("a").read(1, std::as_writable_bytes(std::span{bytes})).ok());
  CHECK(bytes == "vw");
  std::filesystem::resize_file(file, good_file.size() - 1);
  CHECK(fails_with(tensors.at("b").read(0, std::as_writable_bytes(std::span{bytes})), "truncated"));
}

TEST_CASE("a file cut short anywhere is called truncated") {
  for (std::size_t size = 0; size < good_file.size(); ++size)
    CHECK(fails_with(open_file(good_file.substr(0, size)), "is truncated"));
}

TEST_CASE("hostile headers are refused") {
  for (const std::string entry :
       {"7", "{}", R"({"dtype":1,"shape":[1],"data_offsets":[0,4]})",
        R"({"dtype":"F32","shape":[2],"data_offsets":[0,4]})", R"({"dtype":"F32","shape":[-1],"data_offsets":[0,4]})",
        R"({"dtype":"F32","shape":[1],"data_offsets":[4,0]})", R"({"dtype":"F32","shape":[1],"data_offsets":[0,2,4]})",
        R"({"dtype":"F32","shape":[1.0],"data_offsets":[0,4]})",
        R"({"dtype":"F32","shape":[4611686018427387905],"data_offsets":[0,4]})"})
    CHECK(fails_with(open_file(safetensors_file("{\"a\":" + entry + "}", "12345678")), "\"a\" do not fit together"));
  CHECK(fails_with(
      open_file(safetensors_file(
          R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[18446744073709551611,18446744073709551615]}})", "1234")),
      "truncated"));
  CHECK(fails_with(open_file(safetensors_file(R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},)"
                                              R"("b":{"dtype":"F32","shape":[1],"data_offsets":[2,6]}})",
                                              "123456")),
                   "overlap"));
  CHECK(fails_with(open_file(safetensors_file("[]", "")), "not a JSON object"));
  CHECK(fails_with(open_file(safetensors_file(std::string(100000, '['), "")), "not a JSON object"));
  CHECK(fails_with(open_file(std::string(64, '\xFF')), "limit of 16MiB"));
  CHECK(fails_with(open_file("version https://git-lfs.example/spec/v1\n"), "Git LFS"));
}

TEST_CASE("whatever a damaged header lets through lies within the file") {
  std::mt19937 random{1};
  const scratch_folder folder;
  int accepted = 0;
  for (int round = 0; round < 300; ++round) {
    auto content = good_file;
    content[random() % content.size()] = "0123456789-,[]\"e"[random() % 16];
    folder.write("model.safetensors", content);
    for (const auto& [name, tensor] : open_checkpoint(folder.path()).value_or(checkpoint{})) {
      CHECK(tensor.file_offset + tensor.bytes <= content.size());
      ++accepted;
    }
  }
  CHECK(accepted > 0);
}

TEST_CASE("shards must be distinct files beside their index") {
  const scratch_folder folder;
  CHECK(fails_with(open_checkpoint(folder.path()).status(), "neither model.safetensors nor"));
  const auto open_index = [&](const std::string& map) {
    folder.write("model.safetensors.index.json", R"({"weight_map":)" + map + "}");
    return open_checkpoint(folder.path()).status();
  };
  folder.write("one", good_file);
  folder.write("two", good_file);
  REQUIRE(::mkfifo((folder.path() / "pipe").c_str(), 0600) == 0);
  CHECK(open_index(R"({"a":"one","b":"one"})").ok());
  CHECK(fails_with(open_index(R"({"a":"one","b":"two"})"), "repeats the weight \"a\""));
  CHECK(fails_with(open_index(R"({"a":"one","b":"absent"})"), "absent"));
  CHECK(fails_with(open_index(R"({"a":"../one"})"), "not a file beside it"));
  CHECK(fails_with(open_index(R"({"a":"pipe"})"), "cannot read"));
  CHECK(fails_with(open_index(R"({"a":1})"), "weight_map"));
}

}  // namespace dynamo::test
