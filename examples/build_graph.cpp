// Builds a disaggregated graph in C++ and streams one answer, with no HTTP.
//
//   build/examples/build_graph HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
//   build/examples/build_graph echo "Hello"

#include <dynamo/dynamo.hpp>
#include <iostream>

int main(int argc, char** argv) try {
  dynamo::init(argc, argv);
  if (argc != 3) {
    std::cerr << "usage: build_graph MODEL|echo MESSAGE\n";
    return 2;
  }
  const std::string model = argv[1];
  const dynamo::settings worker{{"engine", model == "echo" ? "echo" : "native"}, {"placement", "process"}};

  dynamo::graph graph;
  graph.node("gateway", "gateway", {{"http", "false"}})
      .node("router", "router")
      .node("prefill", "prefill", worker)
      .node("decode", "decode", worker)
      .edge("gateway -> router -> prefill -> decode");
  if (model != "echo")
    graph.model(model);

  dynamo::server server{graph};
  auto generation = server.generate({.messages = {{"user", argv[2]}}, .max_tokens = 64, .temperature = 0});
  while (const auto chunk = generation.next())
    std::cout << chunk->text << std::flush;
  std::cout << '\n';
} catch (const dynamo::error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
