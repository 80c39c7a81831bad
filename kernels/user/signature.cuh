// Lets the compiler itself say what a user's kernel takes, after macros, aliases and templates.
//
// Go asks NVRTC for the symbol of gk_probe<decltype(gk_of(kernel))>. Each parameter is a number among its template
// arguments, and so in the symbol. user/signature.go reads the same bits.
//
// This follows the user's source, so every name has a prefix: macros such as N and T are common there. It must be
// C++11.
#pragma once

#undef f16
#undef bf16

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8x2_e4m3;
struct __nv_fp8x4_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8x2_e5m2;
struct __nv_fp8x4_e5m2;
namespace gk {
struct f16;
struct bf16;
}  // namespace gk

namespace gk_signature {

using gk_Code = unsigned long long;

// As tensor.DType, where zero is a type of the user's own. gk_character is an 8-bit integer of either sign.
enum {
  gk_opaque,
  gk_u8,
  gk_i32,
  gk_i64,
  gk_f16,
  gk_bf16,
  gk_f32,
  gk_f64,
  gk_boolean,
  gk_i8,
  gk_i16,
  gk_u16,
  gk_u32,
  gk_u64,
  gk_e4m3 = 16,
  gk_e5m2,
  gk_character = 255
};

template <class gk_T, bool gk_Enum = __is_enum(gk_T)> struct gk_Element {
  static constexpr gk_Code gk_type = gk_opaque;
};
template <class gk_T> struct gk_Element<gk_T, true> : gk_Element<__underlying_type(gk_T)> {};

#define GK_ELEMENT(gk_T, gk_code)               \
  template <> struct gk_Element<gk_T, false> {  \
    static constexpr gk_Code gk_type = gk_code; \
  }
#define GK_VECTORS(gk_T, name, gk_code) \
  GK_ELEMENT(gk_T, gk_code);            \
  GK_ELEMENT(name##2, gk_code);         \
  GK_ELEMENT(name##3, gk_code);         \
  GK_ELEMENT(name##4, gk_code)
GK_VECTORS(signed char, char, gk_i8);
GK_VECTORS(unsigned char, uchar, gk_u8);
GK_VECTORS(short, short, gk_i16);
GK_VECTORS(unsigned short, ushort, gk_u16);
GK_VECTORS(int, int, gk_i32);
GK_VECTORS(unsigned int, uint, gk_u32);
GK_VECTORS(float, float, gk_f32);
GK_ELEMENT(char, gk_character);
GK_ELEMENT(bool, gk_boolean);
GK_ELEMENT(long, gk_i64);
GK_ELEMENT(long long, gk_i64);
GK_ELEMENT(unsigned long, gk_u64);
GK_ELEMENT(unsigned long long, gk_u64);
GK_ELEMENT(double, gk_f64);
GK_ELEMENT(double2, gk_f64);
GK_ELEMENT(__half, gk_f16);
GK_ELEMENT(__half2, gk_f16);
GK_ELEMENT(gk::f16, gk_f16);
GK_ELEMENT(__nv_bfloat16, gk_bf16);
GK_ELEMENT(__nv_bfloat162, gk_bf16);
GK_ELEMENT(gk::bf16, gk_bf16);
GK_ELEMENT(__nv_fp8_e4m3, gk_e4m3);
GK_ELEMENT(__nv_fp8x2_e4m3, gk_e4m3);
GK_ELEMENT(__nv_fp8x4_e4m3, gk_e4m3);
GK_ELEMENT(__nv_fp8_e5m2, gk_e5m2);
GK_ELEMENT(__nv_fp8x2_e5m2, gk_e5m2);
GK_ELEMENT(__nv_fp8x4_e5m2, gk_e5m2);
#undef GK_VECTORS
#undef GK_ELEMENT

template <gk_Code gk_N> struct gk_Is {
  static constexpr gk_Code gk_value = gk_N;
};

// Zero for void and for a type that is only declared.
template <class gk_T, class = char> struct gk_Shape : gk_Is<0> {};
template <class gk_T>
struct gk_Shape<gk_T, decltype(char(sizeof(gk_T)))> : gk_Is<(alignof(gk_T) << 16 | sizeof(gk_T) << 32)> {};

constexpr gk_Code gk_pointer = 1 << 8, gk_constant = 1 << 9, gk_indirect = 1 << 10;

template <class gk_T> struct gk_Target : gk_Is<gk_Element<gk_T>::gk_type | gk_Shape<gk_T>::gk_value> {};
template <class gk_T> struct gk_Target<const gk_T> : gk_Is<gk_Target<gk_T>::gk_value | gk_constant> {};
template <class gk_T> struct gk_Target<volatile gk_T> : gk_Target<gk_T> {};
template <class gk_T> struct gk_Target<const volatile gk_T> : gk_Target<const gk_T> {};
template <class gk_T> struct gk_Target<gk_T *> : gk_Is<gk_Shape<gk_T *>::gk_value | gk_indirect> {};
template <class gk_T, size_t gk_N> struct gk_Target<gk_T[gk_N]> : gk_Target<gk_T> {};
template <class gk_T, size_t gk_N> struct gk_Target<const gk_T[gk_N]> : gk_Target<const gk_T> {};
template <class gk_T, size_t gk_N> struct gk_Target<volatile gk_T[gk_N]> : gk_Target<gk_T> {};

template <class gk_T> struct gk_Param : gk_Target<gk_T> {};
template <class gk_T> struct gk_Param<gk_T *> : gk_Is<gk_Target<gk_T>::gk_value | gk_pointer> {};
template <class gk_T> struct gk_Param<gk_T &> : gk_Param<gk_T *> {};

template <gk_Code... gk_Each> struct gk_Codes {};
template <class... gk_Params> gk_Codes<gk_Param<gk_Params>::gk_value...> gk_of(void (*)(gk_Params...));
template <class gk_Found> __global__ void gk_probe() {}

// A variable's element, and then its extents.
template <class gk_T, gk_Code... gk_Extents> struct gk_Variable {
  using gk_type = gk_Codes<gk_Target<gk_T>::gk_value, gk_Extents...>;
};
template <class gk_T, size_t gk_N, gk_Code... gk_Extents>
struct gk_Variable<gk_T[gk_N], gk_Extents...> : gk_Variable<gk_T, gk_Extents..., gk_N> {};

}  // namespace gk_signature
