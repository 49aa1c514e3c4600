#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace dynamo {

/// Learns, for each class of blocks, how long it takes until they are used again, and so what they are worth at each
/// age. Classes form trees, and one of which little has been seen is taken to behave like its parent.
class reuse_model {
public:
  using class_id = std::uint16_t;

  /// The roots: blocks of one conversation, and blocks that several have in common.
  static constexpr class_id own = 0;
  static constexpr class_id shared = 1;
  static constexpr int max_traits = 8;

  /// `shared` has this many subclasses, and they have the next ids.
  static constexpr int shared_traits = 6;

  /// Ages are in microseconds, and are binned by their logarithm, so that no time scale is favoured.
  static int bin_of(std::uint64_t age);

  reuse_model();

  /// The subclass with that trait, which is made if it is new.
  class_id refine(class_id parent, int trait);

  /// Notes that blocks were used again at that age, or else that they had not been when last seen.
  void observe(class_id which, int bin, bool reused, float weight) {
    auto& seen = classes_[which];
    seen.ended[bin] += weight;
    seen.reused[bin] += reused ? weight : 0;
  }

  /// Replaces all that was learnt by what has been observed since the last call.
  void fit();

  /// Hit density: the hits to expect for each microsecond of room, if the block is kept for as long as is best.
  /// Positive, and with nothing learnt it is the same for all classes and falls with age.
  float density(class_id which, std::uint64_t age) const;

  /// The factor by which that may be too high. It is large at ages beyond which few reuses have been seen.
  float doubt(class_id which, std::uint64_t age) const;

private:
  static constexpr int bins = 80;  // Up to twelve days.
  using curve = std::array<float, bins>;

  struct block_class {
    class_id parent = 0;
    class_id root = 0;
    std::array<class_id, max_traits> children{};
    curve reused{};
    curve ended{};   // Reused or lost from sight.
    curve hazard{};  // The chance of reuse within a bin, for a block that has reached it.
    curve density{};
  };

  static curve hazard_of(const block_class& seen, const curve* parent);
  static curve density_of(const curve& hazard, float trust);

  std::array<curve, 2> later_reuses_{};  // For each root, those in a bin or after it.
  std::vector<block_class> classes_;     // Parents come before their children.
};

}  // namespace dynamo
