#pragma once

#include <string>
#include <string_view>

namespace cupola {

// The text of a helper file, such as "cuda/vectors.cuh", as it was when Cupola was built.
std::string_view embedded_file(std::string_view name);

// The parts of a helper file that `user` needs, since compilers spend most of their time on the rest.
// A line "//: a b" starts a part that is kept only if `user`, or a kept part, mentions the identifier a or b.
// What comes before the first such line is always kept. Comment lines are dropped.
std::string used_helpers(std::string_view file, std::string_view user);

}  // namespace cupola
