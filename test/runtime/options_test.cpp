#include <stdexcept>

#include "test/runtime/support.h"

namespace cupola::test {
namespace {

TEST(OptionsTest, TakesInductorsModes) {
  Options options;
  options.set("mode", "max-autotune-no-cudagraphs");
  EXPECT_EQ(options.mode, Mode::MaxAutotune);
  options.set("mode", "reduce-overhead");
  EXPECT_EQ(options.mode, Mode::Default);
}

TEST(OptionsTest, NamesTheChoices) {
  Options options;
  EXPECT_TRUE(
      throws<std::invalid_argument>("'tune'; the options are mode, autotune", [&] { options.set("tune", true); }));
  EXPECT_TRUE(throws<std::invalid_argument>("\"max-autotune\"", [&] { options.set("mode", "fast"); }));
  EXPECT_TRUE(throws<std::invalid_argument>("True or False, not None", [&] { options.set("autotune", {}); }));
  EXPECT_EQ(options, Options());
}

}  // namespace
}  // namespace cupola::test
