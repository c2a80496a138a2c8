#include <algorithm>
#include <atomic>

#include "ir/error.h"
#include "runtime/disk_cache.h"
#include "runtime/host_compiler.h"
#include "runtime/kernel_cache.h"
#include "runtime/nvrtc.h"
#include "test/runtime/support.h"

namespace cupola::test {
namespace {

namespace fs = std::filesystem;

class CacheTest : public Isolated {
 protected:
  fs::path folder() const { return cache_.path() / "kernels"; }
  fs::path only_entry() const { return fs::directory_iterator(folder())->path(); }
};

TEST_F(CacheTest, GivesBackWhatWasWritten) {
  const std::string value("a\0b\n", 4);
  EXPECT_EQ(read_cache("key"), std::nullopt);
  write_cache("key", value);
  EXPECT_EQ(read_cache("key"), value);
  EXPECT_EQ(read_cache("other key"), std::nullopt);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
  EXPECT_EQ(fs::status(folder()).permissions(), fs::perms::owner_all);
}

TEST_F(CacheTest, AnyDamageIsAMiss) {
  write_cache("key", "value");
  const std::string whole = read_file(only_entry()).value();
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] ^= 1;
    for (const std::string& bytes : {changed, whole.substr(0, i)}) {
      ASSERT_TRUE(write_file(only_entry(), bytes));
      EXPECT_EQ(read_cache("key"), std::nullopt) << "at byte " << i;
    }
  }
}

TEST_F(CacheTest, IgnoresAFolderThatOthersCanWriteTo) {
  write_cache("key", "value");
  fs::permissions(folder(), fs::perms::all);
  EXPECT_EQ(read_cache("key"), std::nullopt);
}

TEST_F(CacheTest, WorksWithoutAFolder) {
  const ScopedVariable under_a_file("CUPOLA_CACHE_DIR", cache_.add("file", "") / "cache");
  write_cache("key", "value");
  EXPECT_EQ(read_cache("key"), std::nullopt);
}

// Its binaries are the text itself.
struct EchoDevice : Device {
  explicit EchoDevice(std::string model) : model(std::move(model)) {}

  Target target() const override { return {}; }
  std::string fingerprint() const override { return model; }
  std::string compile(const KernelSource& source) const override {
    if (source.body == "bad") fail("syntax error");
    return source.text();
  }
  std::vector<void*> load(const std::string& binary, const KernelSource&) const override {
    return {loaded.emplace_back(std::make_unique<std::string>(binary)).get()};
  }
  void launch(const Launch&, std::span<const uint64_t>) const override {}

  std::string model;
  mutable std::vector<std::unique_ptr<std::string>> loaded;
};

std::vector<std::string> load_texts(const std::shared_ptr<const Device>& device,
                                    const std::vector<std::string>& texts) {
  std::vector<KernelRequest> requests;
  requests.reserve(texts.size());
  for (const std::string& text : texts) requests.push_back({device, {.body = text}});
  load_kernels(requests);
  std::vector<std::string> binaries;
  binaries.reserve(texts.size());
  for (const KernelRequest& request : requests) binaries.push_back(*static_cast<std::string*>(request.functions.at(0)));
  return binaries;
}

TEST_F(CacheTest, CompilesEachTextOnceForEachKindOfDevice) {
  const std::vector<std::string> texts = {"a", "b", "a", "c", "b"};
  const auto device = std::make_shared<EchoDevice>("first");
  EXPECT_EQ(load_texts(device, texts), texts);
  EXPECT_EQ(load_texts(device, texts), texts);
  EXPECT_EQ(counted("kernels_compiled"), 3);
  EXPECT_EQ(counted("cache_hits"), 0);

  EXPECT_EQ(load_texts(std::make_shared<EchoDevice>("first"), texts), texts);
  EXPECT_EQ(counted("cache_hits"), 3);
  EXPECT_EQ(load_texts(std::make_shared<EchoDevice>("second"), texts), texts);
  EXPECT_EQ(counted("kernels_compiled"), 6);
}

TEST_F(CacheTest, ReportsAFailedCompileWithItsKernel) {
  EXPECT_TRUE(throws<Error>("syntax error\nThe kernel was:\nbad", [] {
    load_texts(std::make_shared<EchoDevice>("any"), {"a", "bad", "c"});
  }));
}

TEST_F(CacheTest, HostCompilerTakesOddPathsAndGivesItsLog) {
  const fs::path odd = cache_.path() / "a b;'$(c)";
  fs::create_directory(odd);
  const ScopedVariable scratch("TMPDIR", odd);
  const std::string compiler = find_host_compiler();
  const std::string binary = compile_shared_library(compiler, R"(extern "C" int answer() { return 42; })", {});
  EXPECT_EQ(reinterpret_cast<int (*)()>(load_shared_library(binary, {{"answer"}})[0])(), 42);
  EXPECT_TRUE(
      throws<Error>("undeclared_name", [&] { compile_shared_library(compiler, "int x = undeclared_name;", {}); }));
  EXPECT_TRUE(fs::is_empty(odd));
}

TEST(NvrtcTest, GivesACubinAndTheLog) {
  if (!has_nvrtc()) GTEST_SKIP() << "needs NVRTC";
  const Cubin cubin = compile_cuda(R"(extern "C" __global__ void k(float* x) { *x = expf(*x); })", Target::cuda(90));
  EXPECT_TRUE(cubin.binary.starts_with("\177ELF"));
  EXPECT_NE(cubin.log.find("0 bytes spill stores"), std::string::npos) << cubin.log;
  EXPECT_TRUE(throws<Error>("undeclared_name", [] { compile_cuda("int x = undeclared_name;", Target::cuda(90)); }));
}

}  // namespace
}  // namespace cupola::test
