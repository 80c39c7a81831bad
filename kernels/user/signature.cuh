// Lets the compiler itself say what a user's kernel takes, after macros, aliases and templates.
//
// Go asks NVRTC for the symbol of gk_signature::probe<decltype(gk_signature::of(kernel))>. Each parameter is a
// number among its template arguments, and so in the symbol. user/signature.go reads the same bits.
#pragma once

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
namespace gk {
struct f16;
struct bf16;
}  // namespace gk

namespace gk_signature {

using Code = unsigned long long;

// As tensor.DType, where zero is a type of the user's own. `character` is an 8-bit integer of either sign.
enum { opaque, u8, i32, i64, f16, bf16, f32, f64, boolean, i8, i16, u16, u32, u64, character = 255 };

template <class T, bool Enum = __is_enum(T)> struct Element {
  static constexpr Code type = opaque;
};
template <class T> struct Element<T, true> : Element<__underlying_type(T)> {};

#define GK_ELEMENT(T, code)              \
  template <> struct Element<T, false> { \
    static constexpr Code type = code;   \
  }
#define GK_VECTORS(T, name, code) \
  GK_ELEMENT(T, code);            \
  GK_ELEMENT(name##2, code);      \
  GK_ELEMENT(name##3, code);      \
  GK_ELEMENT(name##4, code)
GK_VECTORS(signed char, char, i8);
GK_VECTORS(unsigned char, uchar, u8);
GK_VECTORS(short, short, i16);
GK_VECTORS(unsigned short, ushort, u16);
GK_VECTORS(int, int, i32);
GK_VECTORS(unsigned int, uint, u32);
GK_VECTORS(float, float, f32);
GK_ELEMENT(char, character);
GK_ELEMENT(bool, boolean);
GK_ELEMENT(long, i64);
GK_ELEMENT(long long, i64);
GK_ELEMENT(unsigned long, u64);
GK_ELEMENT(unsigned long long, u64);
GK_ELEMENT(double, f64);
GK_ELEMENT(double2, f64);
GK_ELEMENT(__half, f16);
GK_ELEMENT(__half2, f16);
GK_ELEMENT(gk::f16, f16);
GK_ELEMENT(__nv_bfloat16, bf16);
GK_ELEMENT(__nv_bfloat162, bf16);
GK_ELEMENT(gk::bf16, bf16);
#undef GK_VECTORS
#undef GK_ELEMENT

// Zero for void and for a type that is only declared.
template <class T, class = char> constexpr Code shape = 0;
template <class T> constexpr Code shape<T, decltype(char(sizeof(T)))> = alignof(T) << 16 | sizeof(T) << 32;

constexpr Code pointer = 1 << 8, constant = 1 << 9, indirect = 1 << 10;

template <class T> constexpr Code target = Element<T>::type | shape<T>;
template <class T> constexpr Code target<const T> = target<T> | constant;
template <class T> constexpr Code target<volatile T> = target<T>;
template <class T> constexpr Code target<const volatile T> = target<T> | constant;
template <class T> constexpr Code target<T *> = shape<T *> | indirect;
template <class T, size_t N> constexpr Code target<T[N]> = target<T>;
template <class T, size_t N> constexpr Code target<const T[N]> = target<const T>;

template <class T> constexpr Code code = target<T>;
template <class T> constexpr Code code<T *> = target<T> | pointer;
template <class T> constexpr Code code<T &> = target<T> | pointer;

template <Code... Each> struct Codes {};
template <class... Params> Codes<code<Params>...> of(void (*)(Params...));
template <class Found> __global__ void probe() {}

}  // namespace gk_signature
