// Linked with libtorch and then with the system's Gloo. It must get an error that names the way out, not a crash.
#include <shardwise/gloo.hpp>

int main(int /*argc*/, char** argv) {
  try {
    const shardwise::Gloo backend(shardwise::Rendezvous{argv[1], 0, 1});
  } catch (const shardwise::Error& error) {
    return error.reason().find("sw::TorchGroup") != std::string_view::npos ? 0 : 1;
  }
  return 1;
}
