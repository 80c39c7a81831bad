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

// POWER sets Y2 to 2 to the power of Y2. It changes Y3 and Y4. A clamp passes on a NaN in the operand
// that is written first.
#define POWER \
	VMAXPD      Y2, Y12, Y2; \
	VMINPD      Y2, Y13, Y2; \
	VADDPD      Y11, Y2, Y3; \
	VSUBPD      Y11, Y3, Y4; \
	VSUBPD      Y4, Y2, Y4; \
	VPSLLQ      $52, Y3, Y3; \
	VMOVUPD     power5<>(SB), Y2; \
	VFMADD213PD power4<>(SB), Y4, Y2; \
	VFMADD213PD power3<>(SB), Y4, Y2; \
	VFMADD213PD power2<>(SB), Y4, Y2; \
	VFMADD213PD power1<>(SB), Y4, Y2; \
	VFMADD213PD power0<>(SB), Y4, Y2; \
	VFMADD213PD Y10, Y4, Y2; \
	VMULPD      Y3, Y2, Y2

// LOGISTIC divides Y0 by one plus 2 to the power of Y2.
#define LOGISTIC \
	POWER; \
	VADDPD Y10, Y2, Y2; \
	VDIVPD Y2, Y0, Y0

// Each function takes its operands in Y0 and Y1, and leaves its result in Y0.

#define EXP \
	VMULPD  log2e<>(SB), Y0, Y2; \
	POWER; \
	VMOVAPD Y2, Y0

// EXP_F64 is exp(x - k·ln 2)·2ᵏ to the precision of float64. It applies 2ᵏ in two halves, each of
// which has a normal exponent even when the result does not.
#define EXP_F64 \
	VMOVUPD      leastArgument<>(SB), Y2; \
	VMOVUPD      mostArgument<>(SB), Y3; \
	VMAXPD       Y0, Y2, Y0; \
	VMINPD       Y0, Y3, Y0; \
	VMOVUPD      log2e<>(SB), Y3; \
	VFMADD213PD  Y11, Y0, Y3; \
	VSUBPD       Y11, Y3, Y4; \
	VFNMADD231PD ln2<>(SB), Y4, Y0; \
	VFNMADD231PD ln2Rest<>(SB), Y4, Y0; \
	VMOVUPD      taylor13<>(SB), Y2; \
	VFMADD213PD  taylor12<>(SB), Y0, Y2; \
	VFMADD213PD  taylor11<>(SB), Y0, Y2; \
	VFMADD213PD  taylor10<>(SB), Y0, Y2; \
	VFMADD213PD  taylor9<>(SB), Y0, Y2; \
	VFMADD213PD  taylor8<>(SB), Y0, Y2; \
	VFMADD213PD  taylor7<>(SB), Y0, Y2; \
	VFMADD213PD  taylor6<>(SB), Y0, Y2; \
	VFMADD213PD  taylor5<>(SB), Y0, Y2; \
	VFMADD213PD  taylor4<>(SB), Y0, Y2; \
	VFMADD213PD  taylor3<>(SB), Y0, Y2; \
	VFMADD213PD  taylor2<>(SB), Y0, Y2; \
	VFMADD213PD  Y10, Y0, Y2; \
	VFMADD213PD  Y10, Y0, Y2; \
	VFMADD132PD  taylor2<>(SB), Y11, Y4; \
	VSUBPD       Y11, Y4, Y5; \
	VSUBPD       Y5, Y3, Y3; \
	VPSLLQ       $52, Y4, Y4; \
	VPSLLQ       $52, Y3, Y3; \
	VMULPD       Y4, Y2, Y2; \
	VMULPD       Y3, Y2, Y0

#define GELU \
	VANDPD      magnitude<>(SB), Y0, Y5; \
	VADDPD      Y9, Y5, Y5; \
	VDIVPD      Y5, Y9, Y5; \
	VMULPD      Y0, Y0, Y2; \
	VMULPD      minusHalfLog2e<>(SB), Y2, Y2; \
	POWER; \
	VMOVUPD     tail10<>(SB), Y6; \
	VFMADD213PD tail9<>(SB), Y5, Y6; \
	VFMADD213PD tail8<>(SB), Y5, Y6; \
	VFMADD213PD tail7<>(SB), Y5, Y6; \
	VFMADD213PD tail6<>(SB), Y5, Y6; \
	VFMADD213PD tail5<>(SB), Y5, Y6; \
	VFMADD213PD tail4<>(SB), Y5, Y6; \
	VFMADD213PD tail3<>(SB), Y5, Y6; \
	VFMADD213PD tail2<>(SB), Y5, Y6; \
	VFMADD213PD tail1<>(SB), Y5, Y6; \
	VFMADD213PD tail0<>(SB), Y5, Y6; \
	VMULPD      Y5, Y2, Y2; \
	VMULPD      Y6, Y2, Y2; \
	VSUBPD      Y2, Y10, Y3; \
	VBLENDVPD   Y0, Y2, Y3, Y2; \
	VMULPD      Y2, Y0, Y0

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

// EACH applies a function to CX elements: by fours, and then to the last few one at a time.
#define EACH(function, loadFour, storeFour, loadOne, storeOne, result) \
	MOVQ    dst+0(FP), DI; \
	MOVQ    a+8(FP), SI; \
	VMOVUPD three<>(SB), Y9; \
	VMOVUPD one<>(SB), Y10; \
	VMOVUPD rounder<>(SB), Y11; \
	VMOVUPD leastPower<>(SB), Y12; \
	VMOVUPD mostPower<>(SB), Y13; \
	XORL    AX, AX; \
	MOVQ    CX, BX; \
	ANDQ    $-4, BX; \
	JZ      rest; \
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

#define UNARY(function) \
	MOVQ n+16(FP), CX; \
	EACH(function, ONE_OPERAND(VMOVUPS), NARROW(VMOVUPS), ONE_OPERAND(VMOVSS), NARROW(VMOVSS), ret+24(FP))

#define BINARY(function) \
	MOVQ b+16(FP), DX; \
	MOVQ n+24(FP), CX; \
	EACH(function, TWO_OPERANDS(VMOVUPS), NARROW(VMOVUPS), TWO_OPERANDS(VMOVSS), NARROW(VMOVSS), ret+32(FP))

TEXT ·expF32(SB), NOSPLIT, $0-32
	UNARY(EXP)

TEXT ·expF64(SB), NOSPLIT, $0-32
	MOVQ n+16(FP), CX
	EACH(EXP_F64, LOAD_F64(VMOVUPD, Y0), STORE_F64(VMOVUPD, Y0), LOAD_F64(VMOVSD, X0), STORE_F64(VMOVSD, X0), ret+24(FP))

TEXT ·geluF32(SB), NOSPLIT, $0-32
	UNARY(GELU)

TEXT ·geluTanhF32(SB), NOSPLIT, $0-32
	UNARY(GELU_TANH)

TEXT ·biasGeluF32(SB), NOSPLIT, $0-40
	BINARY(BIAS_GELU)

TEXT ·biasGeluTanhF32(SB), NOSPLIT, $0-40
	BINARY(BIAS_GELU_TANH)

TEXT ·siluMulF32(SB), NOSPLIT, $0-40
	BINARY(SILU_MUL)
