// Loads a graph file, changes one key, and runs several requests at once.
//
//   build/examples/load_graph configs/aggregated.yaml "Name a colour." "Name a fruit."

#include <dynamo/dynamo.hpp>
#include <iostream>

int main(int argc, char** argv) try {
  dynamo::init(argc, argv);
  if (argc < 3) {
    std::cerr << "usage: load_graph GRAPH MESSAGE...\n";
    return 2;
  }
  dynamo::server server{dynamo::graph::load(argv[1]).set("gateway", "http", "false")};

  // `generate` does not wait for the answer, so the workers batch these requests.
  std::vector<dynamo::generation> generations;
  for (const std::string& text : std::vector<std::string>(argv + 2, argv + argc))
    generations.push_back(server.generate({.messages = {{"user", text}}, .max_tokens = 64, .temperature = 0}));

  for (auto& generation : generations) {
    while (const auto chunk = generation.next()) {
      std::cout << chunk->text;
      if (chunk->finish)
        std::cout << " [" << chunk->usage.completion_tokens << " tokens]\n";
    }
  }
} catch (const dynamo::error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
