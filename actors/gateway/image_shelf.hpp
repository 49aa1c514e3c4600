#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// The image files of a gateway's sequences. Each is kept once, until the last sequence that has it is gone.
class image_shelf {
public:
  /// `files` has one for each image. A simulated sequence has none.
  void add(const pb::Sequence& sequence, std::span<const std::shared_ptr<const std::string>> files);
  void remove(const pb::Sequence& sequence);

  /// Null if no sequence has it.
  const std::string* find(const std::string& key) const;

private:
  struct shelved {
    std::shared_ptr<const std::string> file;
    std::size_t uses = 0;
  };

  std::map<std::string, shelved> by_key_;
};

}  // namespace dynamo
