// Finds the fewest GPUs on which a model trains without offload: fewest-gpus llama-13b a100-80gb
#include <headroom/planner.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: fewest-gpus MODEL GPU\n";
    return 2;
  }
  headroom::planner::Request request;
  request.model = argv[1];
  request.gpu = argv[2];
  request.seq_len = 2048;
  request.flags = {"--offload", "none"};
  try {
    for (request.gpus = 1; request.gpus <= 128; request.gpus *= 2) {
      const headroom::planner::Answer answer = headroom::planner::plan(request);
      if (!answer.can_run()) continue;
      std::cout << request.gpus << " GPUs, " << answer.step_seconds << " s an update: " << answer.flags << '\n';
      return 0;
    }
  } catch (const headroom::planner::BadRequest& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
  return 1;
}
