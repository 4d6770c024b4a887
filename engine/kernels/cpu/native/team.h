// The threads that the kernels run on.
#pragma once

#include <cstddef>

namespace octavo {

// Where a thread runs. The cores of one node are neighbours, and a thread's share of each call follows its speed.
struct Core {
  int cpu, node, speed;  // a `cpu` of -1 is any
};

// The time that calls would take if each thread had a core and memory to itself, as a rehearsal adds it up.
struct Tally {
  long calls = 0, tasks = 0;
  double work = 0, longest = 0;  // seconds: of all the tasks, and of each call's busiest thread
};

// A pool of threads that share the tasks of one call at a time. A call is over when its tasks are done, not when every
// thread has reported. So a thread that has lost its core to the front end, or to another program, holds nobody up
// unless it is in the middle of a task.
class Team {
 public:
  using Task = void (*)(void* context, int task, int thread);

  // Starts the threads, and pins them if `cores` are given. The caller is never pinned, since the threads that it
  // starts would inherit that. Its core is left free for it.
  explicit Team(int size, const Core* cores = nullptr);
  Team(const Team&) = delete;
  ~Team();

  // Calls `task` for each number below `count`. The caller takes part, as thread 0.
  void run(int count, Task task, void* context);

  // Returns the first of `count` shared items that belongs to a node. Nodes are counted from 0.
  int first_of_node(int node, int count) const;

  // Has each thread write zeros to its share of `count` untouched pieces, which puts their pages on its node. A
  // container may not ask for that by a system call.
  void settle(char* pieces, size_t piece_bytes, int count);

  const int size, nodes;
  Tally* rehearsal = nullptr;  // with one, the caller does all the tasks itself, and times each

 private:
  struct State;
  State* const state_;
};

}  // namespace octavo
