// The threads that the kernels run on.
#pragma once

namespace octavo {

// A call is over when its tasks are done, not when every thread has reported. So a thread that has lost its core
// to the front end, or to another program, holds nobody up unless it is in the middle of a task.
class Team {
 public:
  using Task = void (*)(void* context, int task, int thread);

  explicit Team(int size);
  Team(const Team&) = delete;
  ~Team();

  // Calls `task` for each number below `count`. The caller takes part, as thread 0.
  void run(int count, Task task, void* context);

  const int size;

 private:
  struct State;
  State* const state_;
};

}  // namespace octavo
