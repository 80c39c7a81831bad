//go:build !purego

#include "textflag.h"
#include "loop_amd64.h"

#define BEGIN_CONVERT(lanes) \
	MOVQ dst+0(FP), DI; \
	MOVQ a+8(FP), SI; \
	MOVQ n+16(FP), CX; \
	BEGIN(lanes)

#define FINISH_CONVERT(lanes) FINISH(lanes, ret+24(FP))

// WIDEN is a conversion that one instruction does, from elements of the given sizes.
#define WIDEN(op, from, to) \
	BEGIN_CONVERT(32/to); \
	op      (SI)(AX*from), Y0; \
	VMOVDQU Y0, (DI)(AX*to); \
	FINISH_CONVERT(32/to)

// SPLAT fills a register with a 32-bit pattern.
#define SPLAT(pattern, y) \
	MOVL         $pattern, AX; \
	VMOVD        AX, X0; \
	VPBROADCASTD X0, y

// ROUND_BF16 rounds eight floats to bfloat16, each in the low half of its lane. Adding 0x7fff and the
// last bit that is kept rounds to nearest even. A NaN gets its quiet bit instead.
#define ROUND_BF16(y) \
	VPSRLD    $16, y, Y2; \
	VPAND     Y8, Y2, Y2; \
	VPADDD    Y9, y, Y3; \
	VPADDD    Y2, Y3, Y2; \
	VCMPPS    $3, y, y, Y3; \
	VPOR      Y10, y, y; \
	VBLENDVPS Y3, y, Y2, y; \
	VPSRLD    $16, y, y

TEXT ·u8ToI32(SB), NOSPLIT, $0-32
	WIDEN(VPMOVZXBD, 1, 4)

TEXT ·i32ToF32(SB), NOSPLIT, $0-32
	WIDEN(VCVTDQ2PS, 4, 4)

TEXT ·i32ToF64(SB), NOSPLIT, $0-32
	WIDEN(VCVTDQ2PD, 4, 8)

TEXT ·f16ToF32(SB), NOSPLIT, $0-32
	WIDEN(VCVTPH2PS, 2, 4)

TEXT ·f32ToF64(SB), NOSPLIT, $0-32
	WIDEN(VCVTPS2PD, 4, 8)

TEXT ·u8ToF32(SB), NOSPLIT, $0-32
	BEGIN_CONVERT(8)
	VPMOVZXBD (SI)(AX*1), Y0
	VCVTDQ2PS Y0, Y0
	VMOVUPS   Y0, (DI)(AX*4)
	FINISH_CONVERT(8)

TEXT ·u8ToF64(SB), NOSPLIT, $0-32
	BEGIN_CONVERT(4)
	VPMOVZXBD (SI)(AX*1), X0
	VCVTDQ2PD X0, Y0
	VMOVUPD   Y0, (DI)(AX*8)
	FINISH_CONVERT(4)

TEXT ·bf16ToF32(SB), NOSPLIT, $0-32
	BEGIN_CONVERT(8)
	VPMOVZXWD (SI)(AX*2), Y0
	VPSLLD    $16, Y0, Y0
	VMOVDQU   Y0, (DI)(AX*4)
	FINISH_CONVERT(8)

TEXT ·f32ToF16(SB), NOSPLIT, $0-32
	BEGIN_CONVERT(8)
	VMOVUPS   (SI)(AX*4), Y0
	VCVTPS2PH $0, Y0, X0
	VMOVDQU   X0, (DI)(AX*2)
	FINISH_CONVERT(8)

TEXT ·f32ToBF16(SB), NOSPLIT, $0-32
	SPLAT(1, Y8)
	SPLAT(0x7fff, Y9)
	SPLAT(0x400000, Y10)
	BEGIN_CONVERT(16)
	VMOVUPS   (SI)(AX*4), Y0
	VMOVUPS   32(SI)(AX*4), Y1
	ROUND_BF16(Y0)
	ROUND_BF16(Y1)
	VPACKUSDW Y1, Y0, Y0
	VPERMQ    $0xd8, Y0, Y0 // packing interleaves the 128-bit halves
	VMOVDQU   Y0, (DI)(AX*2)
	FINISH_CONVERT(16)

TEXT ·f64ToF32(SB), NOSPLIT, $0-32
	BEGIN_CONVERT(4)
	VCVTPD2PSY (SI)(AX*8), X0
	VMOVUPS    X0, (DI)(AX*4)
	FINISH_CONVERT(4)

// The instruction gives the least integer for whatever it cannot represent. Inverting that makes the
// greatest for positive overflow, and a mask clears it for NaN.
TEXT ·f32ToI32(SB), NOSPLIT, $0-32
	SPLAT(0x4f000000, Y8) // 2^31
	BEGIN_CONVERT(8)
	VMOVUPS   (SI)(AX*4), Y0
	VCMPPS    $0x1d, Y8, Y0, Y1 // greater or equal
	VCMPPS    $7, Y0, Y0, Y2    // not NaN
	VCVTPS2DQ Y0, Y0
	VPXOR     Y1, Y0, Y0
	VPAND     Y2, Y0, Y0
	VMOVDQU   Y0, (DI)(AX*4)
	FINISH_CONVERT(8)

// Here and below, the maximum of a NaN and zero is the operand that is written first: zero.
TEXT ·f32ToU8(SB), NOSPLIT, $0-32
	VXORPS Y8, Y8, Y8
	SPLAT(0x437f0000, Y9) // 255
	BEGIN_CONVERT(8)
	VMOVUPS   (SI)(AX*4), Y0
	VMAXPS    Y8, Y0, Y0
	VMINPS    Y9, Y0, Y0
	VCVTPS2DQ Y0, Y0
	PACK_BYTES
	VMOVQ     X0, (DI)(AX*1)
	FINISH_CONVERT(8)

TEXT ·f64ToU8(SB), NOSPLIT, $0-32
	VXORPD    Y8, Y8, Y8
	SPLAT(255, Y9)
	VCVTDQ2PD X9, Y9
	BEGIN_CONVERT(4)
	VMOVUPD    (SI)(AX*8), Y0
	VMAXPD     Y8, Y0, Y0
	VMINPD     Y9, Y0, Y0
	VCVTPD2DQY Y0, X0
	VPACKUSDW  X0, X0, X0
	VPACKUSWB  X0, X0, X0
	VMOVD      X0, (DI)(AX*1)
	FINISH_CONVERT(4)
