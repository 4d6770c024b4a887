// The two ways in which experts come from a file: mapped where they lie, or read into memory as they are chosen.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "abi.h"

namespace octavo {

// Mapped experts, each of which is checked before its first use. A call whose experts have all been costs nothing.
class CheckedExperts final : public ExpertSource {
 public:
  using Check = std::function<void(std::vector<int32_t> experts)>;  // returns once they are intact

  CheckedExperts(size_t count, Check check) : is_checked_(count), check_(std::move(check)) {}

  void ask(const int32_t* experts, const int32_t*, int count) override {
    std::vector<int32_t> unchecked;
    for (int i = 0; i < count; i++) {
      if (!is_checked_[experts[i]]) unchecked.push_back(experts[i]);
    }
    if (!unchecked.empty()) check_(unchecked);
    for (int32_t expert : unchecked) is_checked_[expert] = true;
    asked_.assign(experts, experts + count);
  }

  int take(int32_t* experts) override {
    int count = 0;
    for (int32_t expert : asked_) experts[count++] = expert;
    asked_.clear();
    return count;
  }

 private:
  std::vector<bool> is_checked_;
  std::vector<int32_t> asked_;
  const Check check_;
};

// Experts that may lie at another address each time. All of an expert's buffers move together.
class FetchedExperts final : public ExpertSource {
 public:
  using Ask = std::function<void(std::vector<int32_t> experts, std::vector<int32_t> heights)>;
  using Take = std::function<std::vector<std::pair<int32_t, uintptr_t>>()>;  // experts, each with its address

  // `addresses` has where each of `experts` begins, as its matrices now point.
  FetchedExperts(Expert* experts, std::vector<uintptr_t> addresses, Ask ask, Take take)
      : experts_(experts), addresses_(std::move(addresses)), ask_(std::move(ask)), take_(std::move(take)) {}

  void ask(const int32_t* experts, const int32_t* heights, int count) override {
    ask_({experts, experts + count}, {heights, heights + count});
  }

  int take(int32_t* experts) override {
    int count = 0;
    for (const auto& [number, address] : take_()) {
      const uintptr_t distance = address - std::exchange(addresses_.at(number), address);
      Expert& expert = experts_[number];
      for (Matrix* matrix : {expert.up, expert.up + 1, &expert.down}) {
        shift(matrix->data, distance);
        shift(matrix->bias, distance);
        shift(matrix->coding.order, distance);
      }
      experts[count++] = number;
    }
    return count;
  }

 private:
  template <class T> static void shift(T*& pointer, uintptr_t distance) {
    if (pointer) pointer = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + distance);
  }

  Expert* const experts_;
  std::vector<uintptr_t> addresses_;
  const Ask ask_;
  const Take take_;
};

}  // namespace octavo
