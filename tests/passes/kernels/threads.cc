// Shares work from several threads, and in forked children. A fault fails it.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "threads.h"

void Share(int times) {
  for (int time = 0; time < times; ++time) {
    int visits[60] = {};
    InParts(4, [&](int part, int parts) {
      for (int i = part; i < 60; i += parts) ++visits[i];
    });
    if (std::count(visits, visits + 60, 1) != 60) _exit(1);
    if (time % 16 == 0) usleep(1000);  // The helpers fall asleep.
  }
}

// The first part waits for the second, so it ends only if a helper takes one.
void NeedAHelper() {
  std::atomic<bool> done{false};
  InParts(2, [&](int part, int parts) {
    if (parts != 2) _exit(2);
    if (part) done = true;
    while (!done) usleep(100);
  });
}

int main(int, char** arguments) {
  cores = 12;
  alarm(100);
  std::vector<std::thread> callers;
  for (int i = 0; i < 3; ++i) callers.emplace_back(Share, 500);
  for (auto& caller : callers) caller.join();
  NeedAHelper();
  for (int children = std::atoi(arguments[1]); children; --children) {
    Share(20);
    if (!fork()) alarm(20), Share(100), NeedAHelper(), _exit(0);
    int status;
    if (wait(&status) < 0 || status) return 3;
  }
}
