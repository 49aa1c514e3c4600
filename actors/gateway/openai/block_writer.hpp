#pragma once

#include <vector>

#include "actors/gateway/openai/event_writer.hpp"

namespace dynamo::openai {

/// For dialects whose reply is a list of blocks: reasoning, text and calls, each of which a stream opens, fills and
/// closes in turn. There is one choice.
class block_writer : public event_writer {
public:
  using event_writer::event_writer;

protected:
  struct block {
    reply_piece::kind what;  ///< `call_start` for a call.
    std::string name;        ///< Of a call's tool.
    std::string text;        ///< Or a call's arguments.
    std::string id;          ///< Letters and digits.
  };

  /// These are called only for a stream. The block in question is the last.
  virtual void on_begin(const text_event& first) = 0;
  virtual void on_open() = 0;
  virtual void on_piece(std::string_view piece) = 0;
  virtual void on_close(bool is_cut_off) = 0;
  virtual void on_end(const text_event& last) = 0;

  virtual std::string whole_reply(const text_event& last) const = 0;

  /// `members` go after the type, each with a comma before it.
  static std::string frame(std::string_view type, std::string_view members);
  void emit(std::string_view type, std::string_view members) { frames_ += frame(type, members); }

  const std::vector<block>& blocks() const { return blocks_; }

  /// The tokens that a request has added to the cache under a pin.
  static std::uint64_t newly_pinned(const text_event& event);

private:
  void take(const text_event& event) final;
  void add(reply_piece::kind what, const std::string& piece);

  std::vector<block> blocks_;
  std::string frames_;
  bool has_begun_ = false;
};

}  // namespace dynamo::openai
