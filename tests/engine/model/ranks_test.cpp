#include <random>

#include "engine/kv/block_map.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/reference/backend.hpp"
#include "served_model.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {
namespace {

const executor_options exact{
    .kv_cache_bytes = 4 << 20, .kv_dtype = "f32", .max_step_tokens = 108, .max_step_sequences = 8};

/// Some share a prefix, some stop early, and one has a penalty.
std::vector<pb::Sequence> varied_sequences(std::mt19937& random, const tiny_model& model) {
  std::vector<pb::Sequence> sequences;
  for (sequence_id id = 1; id <= 12; ++id) {
    const auto first = model.prompt.begin() + static_cast<int>(random() % 3);
    auto& sequence = sequences.emplace_back(
        make_sequence(id, {first, first + 1 + static_cast<int>(random() % 40)}, 1 + static_cast<int>(random() % 40)));
    sequence.mutable_sampling()->set_temperature(1);
    sequence.mutable_sampling()->set_seed(id);
    sequence.mutable_sampling()->set_presence_penalty(id == 3 ? 1 : 0);
    sequence.mutable_stop()->set_min_tokens(random() % 6);
    for (int stops = 0; stops < 6; ++stops)
      sequence.mutable_stop()->add_stop_tokens(static_cast<int>(random() % 101));
  }
  return sequences;
}

}  // namespace

TEST_CASE("a model that is spread over ranks matches transformers") {
  const std::pair<const char*, model_shard> cases[] = {
      {"llama_biases", {.tensor = 2}},
      {"smollm2", {.tensor = 4}},
      {"qwen2", {.tensor = 2, .data = 2}},
      {"mixtral", {.tensor = 2}},
      {"qwen3_moe", {.tensor = 4, .expert = 2}},
      {"qwen3_moe", {.data = 4, .expert = 4}},
      {"deepseek", {.tensor = 2, .data = 2, .expert = 4}},
      {"deepseek_plain", {.data = 2}},
      {"deepseek_fp8", {.tensor = 2}},
  };
  for (const auto& [name, shard] : cases) {
    INFO(std::string{name} << " as " << describe(shard));
    CHECK(served_model{tiny_model::named(name), shard, exact}.largest_error() < 4e-5F);
  }
}

TEST_CASE("a shard keeps the whole model's fingerprint, and fp8 wherever its slices are whole squares") {
  const scratch_folder folder;
  tiny_model::named("deepseek_fp8").save(folder);
  const auto packer = make_reference_backend();
  const auto whole = must(pack_in_memory(folder.path(), *packer));
  const auto sliced = must(pack_in_memory(folder.path(), *packer, {.shard = {.tensor = 2, .rank = 1}}));
  const auto dealt = must(pack_in_memory(folder.path(), *packer, {.shard = {.tensor = 2, .expert = 2, .rank = 1}}));
  CHECK(sliced.fingerprint() == whole.fingerprint());
  CHECK(dealt.image().payload.size() < whole.image().payload.size() * 0.7);
  CHECK((whole.type_of("1.experts.gate_up") == dtype::f8 && dealt.type_of("1.experts.gate_up") == dtype::f8));
  CHECK((sliced.type_of("1.experts.gate_up") == dtype::bf16 && sliced.type_of("0.gate_up") == dtype::f8));
}

TEST_CASE("a layout that cannot work is refused") {
  const auto refusal = [](const char* name, const model_shard& shard) {
    const scratch_folder folder;
    tiny_model::named(name).save(folder);
    return pack_in_memory(folder.path(), *make_reference_backend(), {.shard = shard}).status();
  };
  CHECK(fails_with(refusal("llama3", {.tensor = 3}), "does not divide the 4 attention heads"));
  CHECK(fails_with(refusal("llama3", {.tensor = 2, .expert = 2}), "needs experts"));
  CHECK(fails_with(refusal("mixtral", {.data = 3, .expert = 3}), "does not divide the 4 experts"));
  CHECK(fails_with(refusal("mixtral", {.tensor = 2, .expert = 4}), "adds no GPUs"));
  CHECK(fails_with(refusal("qwen3_moe_sparse_step", {.tensor = 2}), "cannot be sliced"));
}

TEST_CASE("planning a step ahead changes no token, in a cramped pool and across groups too") {
  const auto model = tiny_model::named("mixtral");
  for (const model_shard shard : {model_shard{}, {.data = 2, .expert = 2}}) {
    auto options = exact;
    options.kv_cache_bytes = 80 << 10;
    options.block_size = 4;
    served_model served{model, shard, options};
    for (unsigned seed = 0; seed < 6; ++seed) {
      CAPTURE(seed);
      std::mt19937 random{seed};
      const auto sequences = varied_sequences(random, model);
      auto expected = tokens_of(served.serve(sequences));
      const sequence_id cancelled = 1 + random() % sequences.size();
      auto steps_left = random() % 30;
      auto actual = tokens_of(served.serve(sequences, /*plans_ahead=*/true, [&] {
        if (steps_left-- == 0)
          served.engine().remove(cancelled);
      }));
      expected[cancelled].resize(actual[cancelled].size());
      CHECK((actual == expected));
      CHECK(served.engine().pool().used() == 0);
    }
    CHECK(served.steps_planned_ahead > 30);
  }
}

TEST_CASE("blocks keep their heads between any two spreads, and through the host tier") {
  constexpr int layers = 3;
  constexpr std::size_t head_bytes = 2;
  struct replica {
    replica(int heads, kv_spread spread) : layout{.blocks = 3 * spread.data, .spread = spread} {
      const std::size_t bytes = heads * head_bytes;
      for (std::size_t layer = 0; layer < layers; ++layer)
        layout.layers.push_back({heads, 1, layer * bytes, layers * bytes, bytes});
      const block_map map{layout};
      memory.assign(spread.ranks(), std::string(map.device_bytes(), '.'));
      memory[0].resize(map.device_bytes() + 2 * map.block_bytes(), '.');
    }

    void read(const replica& source, block_id from, block_id to) {
      rank_copies copies;
      block_map{layout}.add_copies(block_map{source.layout}, from, to, copies);
      const auto allowed = block_map{layout}.pairs_with(block_map{source.layout}, to >= layout.blocks);
      for (const auto& [pair, list] : copies) {
        REQUIRE(std::ranges::count(allowed, pair) == 1);
        for (const auto& copy : list)
          memory[pair.reader].replace(copy.to, copy.bytes, source.memory[pair.source], copy.from, copy.bytes);
      }
    }

    kv_layout layout;
    std::vector<std::string> memory;
  };
  std::mt19937 random{1};
  for (int round = 0; round < 300; ++round) {
    const int heads = 1 << random() % 4;
    const auto any_spread = [&] { return kv_spread{1 << random() % 4, 1 + static_cast<int>(random() % 3)}; };
    replica first{heads, {}};
    for (auto& byte : first.memory[0])
      byte = static_cast<char>('A' + random() % 50);
    const auto block = first.memory[0].substr(0, layers * heads * head_bytes);
    replica second{heads, any_spread()};
    replica third{heads, any_spread()};
    const auto stop = static_cast<block_id>(random() % (second.layout.blocks + 2));
    const auto end = static_cast<block_id>(random() % third.layout.blocks);
    second.read(first, 0, stop);
    third.read(second, stop, end);
    for (int member = 0, tensor = third.layout.spread.tensor; member < tensor; ++member) {
      const auto own = share_of(heads, member, tensor).times(head_bytes);
      std::string expected;
      for (int layer = 0; layer < layers; ++layer)
        expected += block.substr(layer * heads * head_bytes + own.first, own.count);
      REQUIRE(third.memory[end / 3 * tensor + member].substr(end % 3 * expected.size(), expected.size()) == expected);
    }
  }
}

}  // namespace dynamo::test
