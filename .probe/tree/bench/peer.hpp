// PyTorch as a process beside this rank, so that its rounds can take turns with ours.
#pragma once

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <stdexcept>
#include <string>

class Peer {
 public:
  /// `command` is a shell command that runs bench/peers.py.
  explicit Peer(std::string command) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw std::runtime_error("no socket");
    socket_ = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    std::string shell = "sh", flag = "-c";
    const std::array<char*, 4> arguments{shell.data(), flag.data(), command.data()};
    const int error = posix_spawnp(&process_, "sh", &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (error != 0) throw std::runtime_error("could not run " + command);
  }

  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;

  ~Peer() {
    close(socket_);
    waitpid(process_, nullptr, 0);
  }

  /// One round's time for a call of this row, or 0 if PyTorch has no such call.
  [[nodiscard]] double seconds(const std::string& row) const {
    const std::string line = row + "\n";
    double answer = 0;
    send(socket_, line.data(), line.size(), MSG_NOSIGNAL);
    if (recv(socket_, &answer, sizeof answer, MSG_WAITALL) != sizeof answer)
      throw std::runtime_error("PyTorch failed on " + row);
    return answer;
  }

 private:
  int socket_ = -1;
  pid_t process_ = 0;
};
