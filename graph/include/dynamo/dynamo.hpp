/// The embedding API: build or load a graph, start it, and generate. This is the only installed header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace dynamo {

std::string_view version();

enum class error_kind {
  bad_graph,    ///< The message has the file, the line and the cause.
  bad_request,  ///< A field is out of range, an image is bad, or the prompt is too long.
  refused,      ///< A stage turned the request down.
  overloaded,
  unavailable,  ///< No worker can serve the request, or the server has stopped.
  failed,       ///< Anything else, such as a damaged model or a port in use.
};

/// What every function here throws.
class error : public std::runtime_error {
public:
  error(error_kind kind, const std::string& message) : std::runtime_error{message}, kind_{kind} {}
  error_kind kind() const { return kind_; }

private:
  error_kind kind_;
};

/// A node's keys, with values spelled as in a graph file: {{"replicas", "2"}, {"kv_cache", "512MiB"}}.
using settings = std::map<std::string, std::string>;

/// A graph file's content. It is checked as a whole, by `check` or when a server starts it.
class graph {
public:
  graph();
  graph(const graph& other);
  graph& operator=(const graph& other);
  ~graph();

  static graph load(const std::filesystem::path& file);
  static graph parse(std::string_view yaml);

  /// A hub name or a folder. Replaces every model named so far.
  graph& model(const std::string& name);
  graph& node(const std::string& name, const std::string& kind, const settings& keys = {});
  /// One edge or a chain: "gateway -> router -> decode".
  graph& edge(const std::string& chain);
  /// As `--set NODE.KEY=VALUE`.
  graph& set(const std::string& node, const std::string& key, const std::string& value);

  /// Throws if the graph is wrong. Reads no model.
  void check() const;

private:
  friend struct api_access;
  struct state;
  std::unique_ptr<state> state_;
};

struct message {
  std::string role;
  std::string content;
};

/// A picture in a chat. Set `url` or `bytes`.
struct image {
  std::string url;                      ///< http(s) or data.
  std::string bytes;                    ///< The content of a JPEG, PNG or WebP file.
  std::optional<std::size_t> position;  ///< The message before whose text it goes. By default, the last.
  bool low_detail = false;              ///< It is shrunk to 64 tokens, as far as the model allows.
};

/// Set `messages` for a chat, or `prompt` to continue raw text. The fields mean what they do in the HTTP API.
struct request {
  std::vector<message> messages;
  std::string prompt;
  std::optional<int> max_tokens;
  double temperature = 1;
  double top_p = 1;
  int top_k = 0;
  double min_p = 0;
  double frequency_penalty = 0;
  double presence_penalty = 0;
  double repetition_penalty = 1;
  std::map<std::int32_t, double> logit_bias;
  std::optional<std::int64_t> seed;
  std::vector<std::string> stop;
  std::vector<std::int32_t> stop_token_ids;
  int min_tokens = 0;
  bool ignore_eos = false;
  bool logprobs = false;
  std::string model;  ///< Its name in the API. Empty is the graph's first.
  int priority = 0;   ///< Higher goes first.
  unsigned strict_priority = 0;
  unsigned expected_output = 0;    ///< Tokens, or 0 if unknown.
  unsigned pin_seconds = 0;        ///< How long the prompt's KV is to be kept, up to the gateway's `max_pin_ttl`.
  std::vector<image> images = {};  ///< They load after `generate` has returned, so a bad one makes `next` throw.
};

enum class finish_reason { stop, length };

struct token_usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int completion_tokens = 0;
  int pinned_tokens = 0;  ///< What `pin_seconds` has been granted for.
};

/// The next piece of a generation.
struct chunk {
  std::string text;  ///< Whole UTF-8 characters; empty while a token leaves one unfinished.
  std::vector<std::int32_t> tokens;
  std::vector<float> logprobs;          ///< One for each token, if asked for.
  std::optional<finish_reason> finish;  ///< Set in the last chunk.
  token_usage usage;                    ///< Set in the last chunk.
};

/// A running request. Destroying it cancels it. If it is not read, it pauses.
class generation {
public:
  generation(generation&& other) noexcept;
  generation& operator=(generation&& other) noexcept;
  ~generation();

  /// Waits for the next chunk. Empty after the last one or after `cancel`. Throws if the request fails.
  std::optional<chunk> next();

  /// Frees the request's work everywhere. May be called from another thread, and wakes `next`.
  void cancel();

private:
  friend struct api_access;
  struct state;
  explicit generation(std::shared_ptr<state> shared);
  std::shared_ptr<state> state_;
};

/// This host's part in a graph that spans several. The fields mean what the flags of the same names do.
struct cluster {
  std::vector<std::string> only;  ///< The nodes that run here. Empty is all of them.
  std::string discovery;          ///< "etcd://HOST:PORT" or "kubernetes://NAME".
  std::string advertise;
  std::filesystem::path certificates;
  bool insecure = false;
  std::map<std::string, std::string> labels;
  std::uint16_t probe_port = 0;
};

/// A running graph. Its methods are thread-safe.
class server {
public:
  /// Downloads the model if need be, starts every replica, and returns when all are ready.
  explicit server(const graph& description);
  /// The same for this host's replicas. It waits neither for other hosts nor for etcd.
  server(const graph& description, const cluster& options);
  server(const server&) = delete;
  server& operator=(const server&) = delete;
  ~server();

  generation generate(const request& what);

  /// "http://127.0.0.1:8000", or empty if the gateway has `http: false`.
  std::string url() const;

  /// The JSON that `GET /v1/graph` returns.
  std::string status() const;

  /// As `PATCH /v1/graph/nodes/NODE`. Returns at once; replicas start or drain afterwards.
  void scale(const std::string& node, unsigned replicas);

  /// Moves to another graph with no failed request. Returns once a replica of each new or changed node serves; the
  /// others follow one at a time. If it throws, nothing has changed.
  void reload(const graph& description);

  /// Refuses new requests, gives running ones the gateway's `drain_timeout`, then ends every replica.
  void stop();

private:
  friend struct api_access;
  struct state;
  std::unique_ptr<state> state_;
};

/// What a stage sees of a request.
struct stage_request {
  std::string id;      ///< The same for each choice of a request, and if it is resumed on another worker.
  std::string prompt;  ///< After the chat template. The stage may rewrite it, the same way for the same input.
  int max_tokens = 0;  ///< The stage may lower it.
};

/// The code of a node kind of your own, placed between the gateway and the router. Each replica has one stage and calls
/// it for one request at a time; it may block. It returns nothing to pass the request on, or the reason to refuse it.
using stage = std::function<std::optional<std::string>(stage_request&)>;

/// Lets graphs name `kind`. Its nodes take `keys` beside `replicas` and `placement`, and `make` gets their values once
/// for each replica; if it throws, the start fails with its message.
void register_kind(const std::string& kind, const std::vector<std::string>& keys,
                   std::function<stage(const settings&)> make);

/// Needed for `placement: process`, which starts this same program again: call it at the top of `main`, after
/// `register_kind`. In such a child it runs the replica and never returns.
void init(int argc, char** argv);

/// The whole of `dynamo-run`, `init` included, with the kinds registered so far. Returns the exit code.
int run_command_line(int argc, char** argv);

}  // namespace dynamo
