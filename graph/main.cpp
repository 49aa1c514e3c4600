#include "dynamo/dynamo.hpp"

int main(int argc, char** argv) {
  return dynamo::run_command_line(argc, argv);
}
