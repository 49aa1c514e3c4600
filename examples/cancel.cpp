// Cancels a long generation as soon as it has written a given word.
//
//   build/examples/cancel configs/aggregated.yaml "One, two, three," seven

#include <dynamo/dynamo.hpp>
#include <iostream>

int main(int argc, char** argv) try {
  dynamo::init(argc, argv);
  if (argc != 4) {
    std::cerr << "usage: cancel GRAPH PROMPT WORD\n";
    return 2;
  }
  dynamo::server server{dynamo::graph::load(argv[1]).set("gateway", "http", "false")};

  auto generation = server.generate({.prompt = argv[2], .max_tokens = 1000, .temperature = 0});
  std::string text;
  bool finished = false;
  while (const auto chunk = generation.next()) {
    text += chunk->text;
    finished = chunk->finish.has_value();
    // This frees the request's blocks on every worker and ends the loop. Any thread may call it.
    if (text.find(argv[3]) != std::string::npos)
      generation.cancel();
  }
  std::cout << text << (finished ? " [finished]\n" : " [cancelled]\n");
} catch (const dynamo::error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
