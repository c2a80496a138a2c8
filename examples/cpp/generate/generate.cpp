// Continues a prompt greedily with the model that export.py saved. It takes and prints the ids of tokens.
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <cupola/model.h>
#ifdef WITH_CUDA_GRAPH
#include <cupola/cuda_graph.h>
#endif

#include <charconv>
#include <chrono>
#include <functional>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// Gives the token after the one that `token` then holds.
std::function<at::Tensor()> step_of(const cupola::Model& decode, const at::Tensor& token, const at::Tensor& position) {
#ifdef WITH_CUDA_GRAPH
  if (decode.why_not_replayable().empty()) {
    const auto graph = std::make_shared<cupola::CudaGraph>(decode, std::vector<c10::IValue>{token, position});
    return [graph] { return graph->replay().toTensor(); };
  }
#endif
  decode.warmup({token, position});
  return [=] { return decode({token, position}).toTensor(); };
}

// The cache has the shape [batch, heads, positions, width].
int64_t positions_in_cache(const cupola::Model& model) {
  for (const cupola::ValueInfo& buffer : model.state()) {
    if (buffer.shape && buffer.shape->size() == 4) return std::get<int64_t>(buffer.shape->at(2));
  }
  throw std::runtime_error("the model has no cache of keys and values");
}

int64_t number(const std::string& word) {
  int64_t value = 0;
  const char* const last = word.data() + word.size();
  const auto [end, error] = std::from_chars(word.data(), last, value);
  if (error != std::errc() || end != last) throw std::runtime_error("not a whole number: " + word);
  return value;
}

}  // namespace

int main(int count, char** words) try {
  if (count < 5) throw std::runtime_error("usage: generate MODEL.cupola MOST_TOKENS END_ID PROMPT_ID...");
  const cupola::Model prefill = cupola::load(words[1]);
  const int64_t most = number(words[2]);
  const int64_t end = number(words[3]);
  std::vector<int64_t> prompt;
  for (int k = 4; k < count; ++k) prompt.push_back(number(words[k]));
  const auto length = std::ssize(prompt);
  if (const int64_t room = positions_in_cache(prefill) - length; most < 1 || most > room) {
    throw std::runtime_error("MOST_TOKENS must be from 1 to " + std::to_string(room) + ", which fills the cache");
  }

  const at::TensorOptions ids = at::TensorOptions(at::kLong).device(prefill.device());
  const at::Tensor token = prefill({at::tensor(prompt, ids).unsqueeze(0), at::arange(length, ids)}).toTensor();
  const at::Tensor position = at::full({1}, length, ids);
  const auto step = step_of(prefill.entry("decode"), token, position);

  const auto start = std::chrono::steady_clock::now();
  int64_t steps = 0;
  for (;; ++steps) {
    const auto id = token.item<int64_t>();
    std::cout << id << ' ' << std::flush;
    if (id == end || steps + 1 == most) break;
    token.copy_(step());
    position.add_(1);
  }
  std::cout << '\n';
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  if (steps > 0) std::cerr << time.count() / static_cast<double>(steps) << " ms for each token\n";
  return 0;
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
