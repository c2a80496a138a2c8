// Functions from the vector library inside torch, SLEEF. Where the process lacks it, libm takes the lanes one by one.

//: SleefFunction kNoLimit
extern "C" void* dlopen(const char* file, int mode);
extern "C" void* dlsym(void* library, const char* name);

// Looked up as the kernel loads, since linking to torch would take longer than compiling.
inline void* symbol_in_torch(const char* name) noexcept {
  constexpr int lazy = 1, only_if_loaded = 4;
  void* torch = dlopen("libtorch_cpu.so", lazy | only_if_loaded);
  return torch ? dlsym(torch, name) : nullptr;
}

#if VECTOR_BYTES == 64
#define SLEEF(name, error) \
  { symbol_in_torch("Sleef_" #name "f16_" #error), symbol_in_torch("Sleef_" #name "d8_" #error) }
#elif VECTOR_BYTES == 32
#define SLEEF(name, error) \
  { symbol_in_torch("Sleef_" #name "f8_" #error), symbol_in_torch("Sleef_" #name "d4_" #error) }
#else
#define SLEEF(name, error) \
  { symbol_in_torch("Sleef_" #name "f4_" #error), symbol_in_torch("Sleef_" #name "d2_" #error) }
#endif

constexpr f64 kNoLimit = __builtin_inf();

// Always called on a whole register, so that a value's result does not depend on the width of its kernel's vectors.
struct SleefFunction {
  void* for_f32;
  void* for_f64;

  template <class T, int N, class... Rest>
  INLINE Vec<T, N> operator()(Vec<T, N> first, Rest... rest) const {
    using Register = Raw<T, VECTOR_BYTES / sizeof(T)>;
    constexpr int whole = sizeof(first), bytes = whole < VECTOR_BYTES ? whole : VECTOR_BYTES;
    for (int at = 0; at < whole; at += bytes) {
      const auto part = [at](const Vec<T, N>& x) {
        Register lanes = {};
        __builtin_memcpy(&lanes, (const char*)&x + at, bytes);
        return lanes;
      };
      const auto function = (Register(*)(Register, decltype(part(rest))...))(kSame<T, f32> ? for_f32 : for_f64);
      const Register result = function(part(first), part(rest)...);
      __builtin_memcpy((char*)&first + at, &result, bytes);
    }
    return first;
  }
  bool exists() const { return for_f32 && for_f64; }
};

//: kSmallAngle
// One larger angle would send every lane down another path, which rounds differently.
template <class T>
constexpr f64 kSmallAngle = kSame<T, f32> ? 120 : 14;

//: LIBRARY
// Beyond the limit SLEEF overflows early or loses accuracy, so libm takes those lanes.
#define LIBRARY(name, error, limit)                                                                      \
  static const SleefFunction sleef_##name = SLEEF(name, error);                                          \
  template <class T, int N>                                                                              \
  Vec<T, N> name(Vec<T, N> x) {                                                                          \
    const bool has_sleef = sleef_##name.exists();                                                        \
    const Vec<bool, N> beyond =                                                                          \
        has_sleef ? bit_not(le(abs(x), splat<N>(literal<T>(limit)))) : splat<N>(literal<bool>(true));    \
    Vec<T, N> y = has_sleef ? sleef_##name(where(beyond, Vec<T, N>{}, x)) : x;                           \
    if (__builtin_expect(!any_lane(beyond.v), 1)) return y;                                              \
    for (int lane = 0; lane < N; ++lane) {                                                               \
      const T a = get(x, lane);                                                                          \
      if (get(beyond, lane)) set(y, lane, kSame<T, f32> ? __builtin_##name##f(a) : __builtin_##name(a)); \
    }                                                                                                    \
    return y;                                                                                            \
  }

//: EACH_PAIR
#define EACH_PAIR(name, x, y)                                                         \
  for (int lane = 0; lane < N; ++lane) {                                              \
    const T a = get(x, lane), b = get(y, lane);                                       \
    set(x, lane, kSame<T, f32> ? __builtin_##name##f(a, b) : __builtin_##name(a, b)); \
  }

//: LIBRARY_BINARY
#define LIBRARY_BINARY(name, error)                             \
  static const SleefFunction sleef_##name = SLEEF(name, error); \
  template <class T, int N>                                     \
  Vec<T, N> name(Vec<T, N> x, Vec<T, N> y) {                    \
    if (sleef_##name.exists()) return sleef_##name(x, y);       \
    EACH_PAIR(name, x, y)                                       \
    return x;                                                   \
  }

//: log10
LIBRARY(log10, u10, kNoLimit)
//: tan
LIBRARY(tan, u10, kSmallAngle<T>)
//: asin
LIBRARY(asin, u10, kNoLimit)
//: acos
LIBRARY(acos, u10, kNoLimit)
//: atan
LIBRARY(atan, u10, kNoLimit)
//: sinh
LIBRARY(sinh, u10, 88)
//: cosh
LIBRARY(cosh, u10, 88)
//: asinh
LIBRARY(asinh, u10, 1e18)
//: acosh
LIBRARY(acosh, u10, 1e18)
//: atanh
LIBRARY(atanh, u10, kNoLimit)
//: erfc
LIBRARY(erfc, u15, 26)
//: lgamma
LIBRARY(lgamma, u10, 1e18)
//: atan2
LIBRARY_BINARY(atan2, u10)
//: hypot
LIBRARY_BINARY(hypot, u05)
//: pow
LIBRARY_BINARY(pow, u10)

//: nextafter
template <class T, int N>
Vec<T, N> nextafter(Vec<T, N> x, Vec<T, N> y) {
  EACH_PAIR(nextafter, x, y)
  return x;
}
