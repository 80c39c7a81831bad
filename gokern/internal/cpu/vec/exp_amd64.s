//go:build !purego

#include "textflag.h"

// These routines work on four lanes of float64. For float32, the spare bits absorb the error of the
// argument, which an exponential magnifies, and the spare range holds subnormal results, so
// polynomials good to a few parts in 10⁹ need no further care.

#define VECTOR(name, value) \
	DATA  name<>+0(SB)/8, $(value); \
	DATA  name<>+8(SB)/8, $(value); \
	DATA  name<>+16(SB)/8, $(value); \
	DATA  name<>+24(SB)/8, $(value); \
	GLOBL name<>(SB), RODATA|NOPTR, $32

VECTOR(one, 1.0)
VECTOR(three, 3.0)
VECTOR(magnitude, 0x7fffffffffffffff)
VECTOR(log2e, 1.4426950408889634)
VECTOR(minusLog2e, -1.4426950408889634)
VECTOR(minusHalfLog2e, -0.7213475204444817)
VECTOR(tanhLinear, -2.302208198144325)  // -2·√(2/π)·log₂e
VECTOR(tanhCubic, -0.1029432395800235)  // 0.044715 times that

// The powers whose exponent fields are those of zero and of infinity.
VECTOR(leastPower, -1023.0)
VECTOR(mostPower, 1024.0)

// Adding 1.5·2⁵² + 1023 rounds to an integer, and leaves it in the low bits as a biased exponent.
VECTOR(rounder, 6755399441056767.0)

// (2ᶠ - 1)/f, interpolated at the Chebyshev points of [-½, ½]. It gives 2ᶠ to 5.1e-9 of its value.
VECTOR(power0, 0.6931471880262287)
VECTOR(power1, 0.24022650760568132)
VECTOR(power2, 0.055503571142201544)
VECTOR(power3, 0.00961808255728395)
VECTOR(power4, 0.0013390863364174759)
VECTOR(power5, 0.00015453162941980736)

// Φ(-a)·exp(a²/2)/t as a polynomial in t = 3/(3 + a), interpolated at the Chebyshev points of
// [1/6, 1], to 1.2e-9 of its value. That covers a up to 15, beyond which float32 underflows.
VECTOR(tail0, 0.1329826783640795)
VECTOR(tail1, 0.13292247238061822)
VECTOR(tail2, 0.1189841950914588)
VECTOR(tail3, 0.08261795956763189)
VECTOR(tail4, 0.07928240105347016)
VECTOR(tail5, -0.09034563487881642)
VECTOR(tail6, 0.20871391468601497)
VECTOR(tail7, -0.3612388412350885)
VECTOR(tail8, 0.29459970794471807)
VECTOR(tail9, -0.11746007709243078)
VECTOR(tail10, 0.018941224617810882)

// ln 2 in two parts, and arguments beyond which exp is zero and infinite in float64.
VECTOR(ln2, 0.6931471805599453)
VECTOR(ln2Rest, 2.3190468138462996e-17)
VECTOR(leastArgument, -800.0)
VECTOR(mostArgument, 800.0)

// The coefficients 1/n! of exp's Taylor series, which stops 6e-18 short on [-½ ln 2, ½ ln 2].
VECTOR(taylor2, 0.5)
VECTOR(taylor3, 0.16666666666666666)
VECTOR(taylor4, 0.041666666666666664)
VECTOR(taylor5, 0.008333333333333333)
VECTOR(taylor6, 0.001388888888888889)
VECTOR(taylor7, 0.0001984126984126984)
VECTOR(taylor8, 2.48015873015873e-05)
VECTOR(taylor9, 2.7557319223985893e-06)
VECTOR(taylor10, 2.755731922398589e-07)
VECTOR(taylor11, 2.505210838544172e-08)
VECTOR(taylor12, 2.08767569878681e-09)
VECTOR(taylor13, 1.6059043836821613e-10)

// For float64: Φ(-a)·exp(a²/2)·(a + 4) as a polynomial in (a - 4)/(a + 4), interpolated at the
// Chebyshev points for a up to 40, to 2e-18. Beyond that, float64 underflows.
VECTOR(wideCentre, 4.0)
VECTOR(wideLimit, 40.0)
VECTOR(wide0, 0.7552851304157515)
VECTOR(wide1, -0.6078966419718921)
VECTOR(wide2, 0.38713740074221453)
VECTOR(wide3, -0.18652185795965745)
VECTOR(wide4, 0.06039657489093769)
VECTOR(wide5, -0.007540188966719381)
VECTOR(wide6, -0.003479692367412914)
VECTOR(wide7, 0.0016308184574697466)
VECTOR(wide8, 0.0001333443125592139)
VECTOR(wide9, -0.00023109493413064064)
VECTOR(wide10, -1.9082589727909575e-06)
VECTOR(wide11, 3.514468067075562e-05)
VECTOR(wide12, 7.166661392310459e-07)
VECTOR(wide13, -5.920156161474508e-06)
VECTOR(wide14, -6.296896838092998e-07)
VECTOR(wide15, 1.0215205012909071e-06)
VECTOR(wide16, 2.717809948345e-07)
VECTOR(wide17, -1.549271323887327e-07)
VECTOR(wide18, -8.536991353342608e-08)
VECTOR(wide19, 1.32610923300199e-08)
VECTOR(wide20, 1.9587727444446167e-08)
VECTOR(wide21, 1.917695265350152e-09)
VECTOR(wide22, -2.511372928694166e-09)
VECTOR(wide23, -7.227674920350449e-10)

// For the logarithm: the bits of √½, the normal numbers, and the coefficients 2/n of 2·atanh.
VECTOR(rootHalf, 0x3fe6a09e667f3bcd)
VECTOR(fraction, 0x000fffffffffffff)
VECTOR(leastNormal, 0x0010000000000000)
VECTOR(mostNormal, 0x7fefffffffffffff)
VECTOR(atanh3, 0.6666666666666666)
VECTOR(atanh5, 0.4)
VECTOR(atanh7, 0.2857142857142857)
VECTOR(atanh9, 0.2222222222222222)
VECTOR(atanh11, 0.18181818181818182)
VECTOR(atanh13, 0.15384615384615385)
VECTOR(atanh15, 0.13333333333333333)
VECTOR(atanh17, 0.11764705882352941)
VECTOR(atanh19, 0.10526315789473684)
VECTOR(atanh21, 0.09523809523809523)

VECTOR(minusHalf, -0.5)
VECTOR(minusOne, -1.0)
VECTOR(cubic, 0.044715)
VECTOR(tanhFactor, -1.5957691216057308) // -2·√(2/π)

// A polynomial is one long chain of dependent instructions. So the commonest functions are written in steps, which take
// an operand x and four spare registers, and run on ONE vector or alternately on TWO.
#define ONE(step) step(Y0, Y2, Y3, Y4, Y5)
#define TWO(step) ONE(step); step(Y1, Y6, Y7, Y8, Y14)

#define ONE_WITH(step, c) step(c, Y0, Y2, Y3, Y4, Y5)
#define TWO_WITH(step, c) ONE_WITH(step, c); step(c, Y1, Y6, Y7, Y8, Y14)

// HORNER takes the polynomial p in f a term further.
#define HORNER(c, x, p, q, f, t) VFMADD213PD c, f, p

// A clamp passes on a NaN in the operand that is written first.
#define POWER_START(x, p, q, f, t) \
	VMAXPD  p, Y12, p; \
	VMINPD  p, Y13, p; \
	VADDPD  Y11, p, q; \
	VSUBPD  Y11, q, f; \
	VSUBPD  f, p, f; \
	VPSLLQ  $52, q, q; \
	VMOVUPD power5<>(SB), p

#define POWER_END(x, p, q, f, t) VMULPD q, p, p

// POWER sets p to 2 to the power of p. It changes q and f.
#define POWER(each, with) \
	each(POWER_START); \
	with(HORNER, power4<>(SB)); \
	with(HORNER, power3<>(SB)); \
	with(HORNER, power2<>(SB)); \
	with(HORNER, power1<>(SB)); \
	with(HORNER, power0<>(SB)); \
	with(HORNER, Y10); \
	each(POWER_END)

// LOGISTIC divides Y0 by one plus 2 to the power of Y2.
#define LOGISTIC \
	POWER(ONE, ONE_WITH); \
	VADDPD Y10, Y2, Y2; \
	VDIVPD Y2, Y0, Y0

// Each function takes its operands in Y0 and Y1, and leaves its result in Y0. On TWO vectors, Y1 is the other.

#define EXP_START(x, p, q, f, t) VMULPD log2e<>(SB), x, p
#define EXP_END(x, p, q, f, t)   VMOVAPD p, x

#define EXP_ON(each, with) each(EXP_START); POWER(each, with); each(EXP_END)

#define EXP_F64_START(x, p, q, f, t) \
	VMOVUPD      leastArgument<>(SB), p; \
	VMOVUPD      mostArgument<>(SB), q; \
	VMAXPD       x, p, f; \
	VMINPD       f, q, f; \
	VMOVUPD      log2e<>(SB), q; \
	VFMADD213PD  Y11, f, q; \
	VSUBPD       Y11, q, x; \
	VFNMADD231PD ln2<>(SB), x, f; \
	VFNMADD231PD ln2Rest<>(SB), x, f; \
	VMOVUPD      taylor13<>(SB), p

#define EXP_F64_END(x, p, q, f, t) \
	VFMADD132PD taylor2<>(SB), Y11, x; \
	VSUBPD      Y11, x, t; \
	VSUBPD      t, q, q; \
	VPSLLQ      $52, x, x; \
	VPSLLQ      $52, q, q; \
	VMULPD      x, p, p; \
	VMULPD      q, p, x

// EXP_F64_ON is exp(x - k·ln 2)·2ᵏ to the precision of float64. It applies 2ᵏ in two halves, each of
// which has a normal exponent even when the result does not.
#define EXP_F64_ON(each, with) \
	each(EXP_F64_START); \
	with(HORNER, taylor12<>(SB)); \
	with(HORNER, taylor11<>(SB)); \
	with(HORNER, taylor10<>(SB)); \
	with(HORNER, taylor9<>(SB)); \
	with(HORNER, taylor8<>(SB)); \
	with(HORNER, taylor7<>(SB)); \
	with(HORNER, taylor6<>(SB)); \
	with(HORNER, taylor5<>(SB)); \
	with(HORNER, taylor4<>(SB)); \
	with(HORNER, taylor3<>(SB)); \
	with(HORNER, taylor2<>(SB)); \
	with(HORNER, Y10); \
	with(HORNER, Y10); \
	each(EXP_F64_END)

#define GELU_START(x, p, q, f, t) \
	VANDPD magnitude<>(SB), x, t; \
	VADDPD Y9, t, t; \
	VDIVPD t, Y9, t; \
	VMULPD x, x, p; \
	VMULPD minusHalfLog2e<>(SB), p, p

#define TAIL_START(x, p, q, f, t) VMOVUPD tail10<>(SB), f
#define TAIL(c, x, p, q, f, t)    VFMADD213PD c, t, f

#define GELU_END(x, p, q, f, t) \
	VMULPD    t, p, p; \
	VMULPD    f, p, p; \
	VSUBPD    p, Y10, q; \
	VBLENDVPD x, p, q, p; \
	VMULPD    p, x, x

#define GELU_ON(each, with) \
	each(GELU_START); \
	POWER(each, with); \
	each(TAIL_START); \
	with(TAIL, tail9<>(SB)); \
	with(TAIL, tail8<>(SB)); \
	with(TAIL, tail7<>(SB)); \
	with(TAIL, tail6<>(SB)); \
	with(TAIL, tail5<>(SB)); \
	with(TAIL, tail4<>(SB)); \
	with(TAIL, tail3<>(SB)); \
	with(TAIL, tail2<>(SB)); \
	with(TAIL, tail1<>(SB)); \
	with(TAIL, tail0<>(SB)); \
	each(GELU_END)

#define EXP     EXP_ON(ONE, ONE_WITH)
#define EXP_F64 EXP_F64_ON(ONE, ONE_WITH)
#define GELU    GELU_ON(ONE, ONE_WITH)

#define GELU_TANH \
	VMULPD      Y0, Y0, Y3; \
	VMOVUPD     tanhCubic<>(SB), Y2; \
	VFMADD213PD tanhLinear<>(SB), Y3, Y2; \
	VMULPD      Y0, Y2, Y2; \
	LOGISTIC

#define BIAS_GELU      VADDPD Y1, Y0, Y0; GELU
#define BIAS_GELU_TANH VADDPD Y1, Y0, Y0; GELU_TANH

#define SILU_MUL \
	VMULPD minusLog2e<>(SB), Y0, Y2; \
	LOGISTIC; \
	VMULPD Y1, Y0, Y0

// GELU_F64 keeps what the rounding of a² loses, in Y8, since the exponential would magnify that.
#define GELU_F64 \
	VMOVAPD     Y0, Y6; \
	VANDPD      magnitude<>(SB), Y0, Y7; \
	VMINPD      wideLimit<>(SB), Y7, Y7; \
	VMULPD      Y7, Y7, Y0; \
	VMOVAPD     Y0, Y8; \
	VFMSUB231PD Y7, Y7, Y8; \
	VMULPD      minusHalf<>(SB), Y0, Y0; \
	EXP_F64; \
	VFMADD132PD minusHalf<>(SB), Y10, Y8; \
	VADDPD      wideCentre<>(SB), Y7, Y4; \
	VSUBPD      wideCentre<>(SB), Y7, Y5; \
	VDIVPD      Y4, Y5, Y5; \
	VMOVUPD     wide23<>(SB), Y2; \
	VFMADD213PD wide22<>(SB), Y5, Y2; \
	VFMADD213PD wide21<>(SB), Y5, Y2; \
	VFMADD213PD wide20<>(SB), Y5, Y2; \
	VFMADD213PD wide19<>(SB), Y5, Y2; \
	VFMADD213PD wide18<>(SB), Y5, Y2; \
	VFMADD213PD wide17<>(SB), Y5, Y2; \
	VFMADD213PD wide16<>(SB), Y5, Y2; \
	VFMADD213PD wide15<>(SB), Y5, Y2; \
	VFMADD213PD wide14<>(SB), Y5, Y2; \
	VFMADD213PD wide13<>(SB), Y5, Y2; \
	VFMADD213PD wide12<>(SB), Y5, Y2; \
	VFMADD213PD wide11<>(SB), Y5, Y2; \
	VFMADD213PD wide10<>(SB), Y5, Y2; \
	VFMADD213PD wide9<>(SB), Y5, Y2; \
	VFMADD213PD wide8<>(SB), Y5, Y2; \
	VFMADD213PD wide7<>(SB), Y5, Y2; \
	VFMADD213PD wide6<>(SB), Y5, Y2; \
	VFMADD213PD wide5<>(SB), Y5, Y2; \
	VFMADD213PD wide4<>(SB), Y5, Y2; \
	VFMADD213PD wide3<>(SB), Y5, Y2; \
	VFMADD213PD wide2<>(SB), Y5, Y2; \
	VFMADD213PD wide1<>(SB), Y5, Y2; \
	VFMADD213PD wide0<>(SB), Y5, Y2; \
	VDIVPD      Y4, Y2, Y2; \
	VMULPD      Y8, Y2, Y2; \
	VMULPD      Y0, Y2, Y2; \
	VSUBPD      Y2, Y10, Y3; \
	VBLENDVPD   Y6, Y2, Y3, Y2; \
	VMULPD      Y2, Y6, Y0

// LOGISTIC_F64 sets Y0 to Y6 over one plus the exponential of Y0.
#define LOGISTIC_F64 \
	EXP_F64; \
	VADDPD      Y10, Y0, Y0; \
	VDIVPD      Y0, Y6, Y0

#define GELU_TANH_F64 \
	VMOVAPD     Y0, Y6; \
	VMULPD      cubic<>(SB), Y0, Y2; \
	VFMADD213PD Y10, Y0, Y2; \
	VMULPD      tanhFactor<>(SB), Y0, Y0; \
	VMULPD      Y2, Y0, Y0; \
	LOGISTIC_F64

#define BIAS_GELU_F64      VADDPD Y1, Y0, Y0; GELU_F64
#define BIAS_GELU_TANH_F64 VADDPD Y1, Y0, Y0; GELU_TANH_F64

#define SILU_MUL_F64 \
	VMOVAPD     Y0, Y6; \
	VMULPD      minusOne<>(SB), Y0, Y0; \
	LOGISTIC_F64; \
	VMULPD      Y1, Y0, Y0

// LOG takes x as 2ᵏ·(1 + f), with 1 + f in [√½, √2). With s = f/(2 + f), log(1 + f) is 2·atanh(s), and 2s is f - s·f.
#define LOG \
	VCMPPD       $9, leastNormal<>(SB), Y0, Y7; \
	VCMPPD       $6, mostNormal<>(SB), Y0, Y8; \
	VPSUBQ       rootHalf<>(SB), Y0, Y0; \
	VPADDQ       Y10, Y0, Y3; \
	VPSRLQ       $52, Y3, Y3; \
	VPADDQ       Y11, Y3, Y3; \
	VSUBPD       Y11, Y3, Y3; \
	VADDPD       Y12, Y3, Y3; \
	VPAND        fraction<>(SB), Y0, Y0; \
	VPADDQ       rootHalf<>(SB), Y0, Y0; \
	VADDPD       Y10, Y0, Y5; \
	VSUBPD       Y10, Y0, Y0; \
	VDIVPD       Y5, Y0, Y5; \
	VMULPD       Y5, Y5, Y4; \
	VMOVUPD      atanh21<>(SB), Y2; \
	VFMADD213PD  atanh19<>(SB), Y4, Y2; \
	VFMADD213PD  atanh17<>(SB), Y4, Y2; \
	VFMADD213PD  atanh15<>(SB), Y4, Y2; \
	VFMADD213PD  atanh13<>(SB), Y4, Y2; \
	VFMADD213PD  atanh11<>(SB), Y4, Y2; \
	VFMADD213PD  atanh9<>(SB), Y4, Y2; \
	VFMADD213PD  atanh7<>(SB), Y4, Y2; \
	VFMADD213PD  atanh5<>(SB), Y4, Y2; \
	VFMADD213PD  atanh3<>(SB), Y4, Y2; \
	VFNMADD213PD Y0, Y4, Y2; \
	VMULPD       Y5, Y2, Y2; \
	VFNMADD231PD ln2Rest<>(SB), Y3, Y2; \
	VSUBPD       Y2, Y0, Y0; \
	VFMADD231PD  ln2<>(SB), Y3, Y0; \
	VORPD        Y7, Y0, Y0; \
	VORPD        Y8, Y0, Y0

// Loads and stores of float32, by a move of four elements or of one.
#define NARROW(move) \
	VCVTPD2PSY Y0, X0; \
	move       X0, (DI)(AX*4)

#define ONE_OPERAND(move) \
	move      (SI)(AX*4), X0; \
	VCVTPS2PD X0, Y0

#define TWO_OPERANDS(move) \
	ONE_OPERAND(move); \
	move      (DX)(AX*4), X1; \
	VCVTPS2PD X1, Y1

#define LOAD_F64(move, register)  move (SI)(AX*8), register
#define STORE_F64(move, register) move register, (DI)(AX*8)
#define TWO_F64(move, first, second) LOAD_F64(move, first); move (DX)(AX*8), second

// EIGHTS applies a function to TWO vectors at a time, while there are so many.
#define EIGHTS(function, load, store) \
	MOVQ    CX, BX; \
	ANDQ    $-8, BX; \
	JZ      fours; \
	PCALIGN $32; \
eight: \
	load; \
	function(TWO, TWO_WITH); \
	store; \
	ADDQ    $8, AX; \
	CMPQ    AX, BX; \
	JLT     eight; \
fours:

#define LOAD_EIGHT      VCVTPS2PD (SI)(AX*4), Y0; VCVTPS2PD 16(SI)(AX*4), Y1
#define STORE_EIGHT     NARROW(VMOVUPS); VCVTPD2PSY Y1, X1; VMOVUPS X1, 16(DI)(AX*4)
#define LOAD_EIGHT_F64  VMOVUPD (SI)(AX*8), Y0; VMOVUPD 32(SI)(AX*8), Y1
#define STORE_EIGHT_F64 VMOVUPD Y0, (DI)(AX*8); VMOVUPD Y1, 32(DI)(AX*8)

#define LOAD_EIGHT_BIASED \
	LOAD_EIGHT; \
	VCVTPS2PD (DX)(AX*4), Y2; \
	VCVTPS2PD 16(DX)(AX*4), Y3; \
	VADDPD    Y2, Y0, Y0; \
	VADDPD    Y3, Y1, Y1

// EACH applies a function to CX elements: by any eights, by fours, and then to the last few one at a time.
#define EACH(eights, function, loadFour, storeFour, loadOne, storeOne, result) \
	MOVQ    dst+0(FP), DI; \
	MOVQ    a+8(FP), SI; \
	VMOVUPD three<>(SB), Y9; \
	VMOVUPD one<>(SB), Y10; \
	VMOVUPD rounder<>(SB), Y11; \
	VMOVUPD leastPower<>(SB), Y12; \
	VMOVUPD mostPower<>(SB), Y13; \
	XORL    AX, AX; \
	eights; \
	MOVQ    CX, BX; \
	ANDQ    $-4, BX; \
	CMPQ    AX, BX; \
	JGE     rest; \
	PCALIGN $32; \
four: \
	loadFour; \
	function; \
	storeFour; \
	ADDQ    $4, AX; \
	CMPQ    AX, BX; \
	JLT     four; \
rest: \
	CMPQ    AX, CX; \
	JGE     done; \
	loadOne; \
	function; \
	storeOne; \
	INCQ    AX; \
	JMP     rest; \
done: \
	VZEROUPPER; \
	MOVQ    CX, result; \
	RET

#define UNARY(eights, function) \
	MOVQ n+16(FP), CX; \
	EACH(eights, function, ONE_OPERAND(VMOVUPS), NARROW(VMOVUPS), ONE_OPERAND(VMOVSS), NARROW(VMOVSS), ret+24(FP))

#define BINARY(eights, function) \
	MOVQ b+16(FP), DX; \
	MOVQ n+24(FP), CX; \
	EACH(eights, function, TWO_OPERANDS(VMOVUPS), NARROW(VMOVUPS), TWO_OPERANDS(VMOVSS), NARROW(VMOVSS), ret+32(FP))

#define UNARY_F64(eights, function) \
	MOVQ n+16(FP), CX; \
	EACH(eights, function, LOAD_F64(VMOVUPD, Y0), STORE_F64(VMOVUPD, Y0), LOAD_F64(VMOVSD, X0), STORE_F64(VMOVSD, X0), ret+24(FP))

#define BINARY_F64(function) \
	MOVQ b+16(FP), DX; \
	MOVQ n+24(FP), CX; \
	EACH(NOP, function, TWO_F64(VMOVUPD, Y0, Y1), STORE_F64(VMOVUPD, Y0), TWO_F64(VMOVSD, X0, X1), STORE_F64(VMOVSD, X0), ret+32(FP))

TEXT ·expF32(SB), NOSPLIT, $0-32
	UNARY(EIGHTS(EXP_ON, LOAD_EIGHT, STORE_EIGHT), EXP)

TEXT ·expF64(SB), NOSPLIT, $0-32
	UNARY_F64(EIGHTS(EXP_F64_ON, LOAD_EIGHT_F64, STORE_EIGHT_F64), EXP_F64)

TEXT ·logF64(SB), NOSPLIT, $0-32
	UNARY_F64(NOP, LOG)

TEXT ·geluF32(SB), NOSPLIT, $0-32
	UNARY(EIGHTS(GELU_ON, LOAD_EIGHT, STORE_EIGHT), GELU)

TEXT ·geluTanhF32(SB), NOSPLIT, $0-32
	UNARY(NOP, GELU_TANH)

TEXT ·biasGeluF32(SB), NOSPLIT, $0-40
	BINARY(EIGHTS(GELU_ON, LOAD_EIGHT_BIASED, STORE_EIGHT), BIAS_GELU)

TEXT ·biasGeluTanhF32(SB), NOSPLIT, $0-40
	BINARY(NOP, BIAS_GELU_TANH)

TEXT ·siluMulF32(SB), NOSPLIT, $0-40
	BINARY(NOP, SILU_MUL)

TEXT ·geluF64(SB), NOSPLIT, $0-32
	UNARY_F64(NOP, GELU_F64)

TEXT ·geluTanhF64(SB), NOSPLIT, $0-32
	UNARY_F64(NOP, GELU_TANH_F64)

TEXT ·biasGeluF64(SB), NOSPLIT, $0-40
	BINARY_F64(BIAS_GELU_F64)

TEXT ·biasGeluTanhF64(SB), NOSPLIT, $0-40
	BINARY_F64(BIAS_GELU_TANH_F64)

TEXT ·siluMulF64(SB), NOSPLIT, $0-40
	BINARY_F64(SILU_MUL_F64)
