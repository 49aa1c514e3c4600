#include "actors/gateway/openai/block_writer.hpp"

#include <algorithm>
#include <functional>

namespace dynamo::openai {

std::string block_writer::frame(std::string_view type, std::string_view members) {
  return fmt::format("event: {0}\ndata: {{\"type\":\"{0}\"{1}}}\n\n", type, members);
}

std::uint64_t block_writer::newly_pinned(const text_event& event) {
  const auto pinned =
      std::min<std::uint64_t>(event.prefill ? event.prefill->pin().tokens() : 0, event.so_far.prompt_tokens);
  return pinned - std::min(pinned, event.so_far.cached_tokens);
}

void block_writer::take(const text_event& event) {
  const bool streams = setting().options.stream;
  if (streams && !std::exchange(has_begun_, true))
    on_begin(event);
  event.for_each_piece(std::bind_front(&block_writer::add, this));
  if (event.usage && blocks_.empty())  // Clients look at the first.
    add(reply_piece::kind::content, "");
  if (streams && event.usage) {
    on_close(event.finish == finish_cause::length);
    on_end(event);
  }
  if (streams)
    send_frames(std::exchange(frames_, {}), event.usage.has_value());
  else if (event.usage)
    send_whole(whole_reply(event));
}

void block_writer::add(reply_piece::kind what, const std::string& piece) {
  const bool streams = setting().options.stream;
  const bool begins_call = what == reply_piece::kind::call_start;
  if (what != reply_piece::kind::arguments && (begins_call || blocks_.empty() || blocks_.back().what != what)) {
    if (streams && !blocks_.empty())
      on_close(/*is_cut_off=*/false);
    blocks_.push_back({what, begins_call ? piece : "", "", fresh_id("", '_').substr(1)});
    if (streams)
      on_open();
  }
  if (begins_call)
    return;
  blocks_.back().text += piece;
  if (streams)
    on_piece(piece);
}

}  // namespace dynamo::openai
