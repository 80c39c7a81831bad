//go:build !purego

#include "go_asm.h"
#include "textflag.h"
#include "loop_amd64.h"

// A vector holds two complex numbers, of neighbouring signals.

DATA imaginarySign<>+0(SB)/8, $0
DATA imaginarySign<>+8(SB)/8, $0x8000000000000000
GLOBL imaginarySign<>(SB), RODATA|NOPTR, $16

// A pass goes through the groups, and through each group's vectors. SI and DI point to a butterfly's first input and
// output, whose others lie R8 and R9 bytes apart. R10 and R11 are three times those. BX points to the group's twiddles,
// R12 counts the groups that are left, and CX the group's bytes.
#define PASS \
	MOVQ           dst+0(FP), DI; \
	MOVQ           src+8(FP), SI; \
	MOVQ           twiddles+16(FP), BX; \
	MOVQ           groups+24(FP), R12; \
	MOVQ           bytes+32(FP), R9; \
	MOVQ           R12, R13; \
	MOVQ           R9, R8; \
	IMULQ          R12, R8; \
	LEAQ           (R8)(R8*2), R10; \
	LEAQ           (R9)(R9*2), R11; \
	VBROADCASTF128 imaginarySign<>(SB), Y15

#define GROUP \
group: \
	MOVQ R9, CX

// The first group's twiddles are all one.
#define TWIDDLES \
	CMPQ R12, R13; \
	JEQ  store

// NEXT_VECTOR closes the inner loop. DI must then skip the group's other outputs, and NEXT_GROUP its twiddles' bytes.
#define NEXT_VECTOR \
	ADDQ $32, SI; \
	ADDQ $32, DI; \
	SUBQ $32, CX; \
	JNZ  next

#define NEXT_GROUP(twiddles) \
	ADDQ twiddles, BX; \
	DECQ R12; \
	JNZ  group; \
	VZEROUPPER; \
	RET

// TIMES multiplies z by cos + i sin.
#define TIMES(z, cos, sin, spare) \
	VPERMILPD      $5, z, spare; \
	VMULPD         sin, spare, spare; \
	VFMADDSUB213PD spare, cos, z

// TWIDDLE multiplies z by the number at an address.
#define TWIDDLE(z, re, im) \
	VBROADCASTSD re, Y12; \
	VBROADCASTSD im, Y13; \
	TIMES(z, Y12, Y13, Y14)

#define TIMES_MINUS_I(z) \
	VPERMILPD $5, z, z; \
	VXORPD    Y15, z, z

// A gather or a scatter has two loops, through the points and through the pairs of signals. AX points into the block, and BX
// to the first of a pair, whose second lies R9 bytes on. Y15 has the factors.
#define POINTS \
	MOVQ        block+0(FP), DI; \
	MOVQ        signals+8(FP), SI; \
	MOVQ        line+16(FP), R9; \
	MOVQ        loops+24(FP), DX; \
	MOVQ        loop_count(DX), R12; \
	MOVQ        (loop__size+loop_block)(DX), R10; \
	MOVQ        (loop__size+loop_signals)(DX), R8; \
	VMOVSD      re+32(FP), X15; \
	VMOVHPD     im+40(FP), X15, X15; \
	VINSERTF128 $1, X15, Y15, Y15; \
outer: \
	MOVQ DI, AX; \
	MOVQ SI, BX; \
	MOVQ (loop__size+loop_count)(DX), CX; \
inner:

#define NEXT_PAIR \
	ADDQ R10, AX; \
	ADDQ R8, BX; \
	DECQ CX; \
	JNZ  inner; \
	ADDQ loop_block(DX), DI; \
	ADDQ loop_signals(DX), SI; \
	DECQ R12; \
	JNZ  outer; \
	VZEROUPPER; \
	RET

TEXT ·radix2(SB), NOSPLIT, $0-56
	PASS
	GROUP

next:
	VMOVUPD (SI), Y1
	VADDPD  (SI)(R8*1), Y1, Y0
	VSUBPD  (SI)(R8*1), Y1, Y1
	TWIDDLES
	TWIDDLE(Y1, 0(BX), 8(BX))

store:
	VMOVUPD Y0, (DI)
	VMOVUPD Y1, (DI)(R9*1)
	NEXT_VECTOR
	ADDQ    R9, DI
	NEXT_GROUP($16)

TEXT ·radix3(SB), NOSPLIT, $0-56
	PASS
	MOVQ         roots+40(FP), AX
	VBROADCASTSD 0(AX), Y8
	VBROADCASTSD 8(AX), Y9
	GROUP

next:
	VMOVUPD     (SI), Y3
	VMOVUPD     (SI)(R8*1), Y5
	VADDPD      (SI)(R8*2), Y5, Y4
	VSUBPD      (SI)(R8*2), Y5, Y5
	VADDPD      Y4, Y3, Y0
	VFMADD231PD Y8, Y4, Y3
	VMULPD      Y9, Y5, Y5
	TIMES_MINUS_I(Y5)
	VSUBPD      Y5, Y3, Y1
	VADDPD      Y5, Y3, Y2
	TWIDDLES
	TWIDDLE(Y1, 0(BX), 8(BX))
	TWIDDLE(Y2, 16(BX), 24(BX))

store:
	VMOVUPD Y0, (DI)
	VMOVUPD Y1, (DI)(R9*1)
	VMOVUPD Y2, (DI)(R9*2)
	NEXT_VECTOR
	LEAQ    (DI)(R9*2), DI
	NEXT_GROUP($32)

TEXT ·radix4(SB), NOSPLIT, $0-56
	PASS
	GROUP
	VBROADCASTSD 0(BX), Y8
	VBROADCASTSD 8(BX), Y9
	VBROADCASTSD 16(BX), Y10
	VBROADCASTSD 24(BX), Y11
	VBROADCASTSD 32(BX), Y12
	VBROADCASTSD 40(BX), Y13

next:
	VMOVUPD (SI), Y0
	VMOVUPD (SI)(R8*1), Y1
	VMOVUPD (SI)(R8*2), Y2
	VMOVUPD (SI)(R10*1), Y3
	VADDPD  Y2, Y0, Y4
	VSUBPD  Y2, Y0, Y5
	VADDPD  Y3, Y1, Y6
	VSUBPD  Y3, Y1, Y7
	TIMES_MINUS_I(Y7)
	VADDPD  Y6, Y4, Y0
	VADDPD  Y7, Y5, Y1
	VSUBPD  Y6, Y4, Y2
	VSUBPD  Y7, Y5, Y3
	TWIDDLES
	TIMES(Y1, Y8, Y9, Y4)
	TIMES(Y2, Y10, Y11, Y5)
	TIMES(Y3, Y12, Y13, Y6)

store:
	VMOVUPD Y0, (DI)
	VMOVUPD Y1, (DI)(R9*1)
	VMOVUPD Y2, (DI)(R9*2)
	VMOVUPD Y3, (DI)(R11*1)
	NEXT_VECTOR
	ADDQ    R11, DI
	NEXT_GROUP($48)

// Of the roots, only those of a fifth and of two fifths of a turn differ, up to the sines' signs.
TEXT ·radix5(SB), NOSPLIT, $0-56
	PASS
	MOVQ         roots+40(FP), AX
	VBROADCASTSD 0(AX), Y8
	VBROADCASTSD 8(AX), Y9
	VBROADCASTSD 16(AX), Y10
	VBROADCASTSD 24(AX), Y11
	GROUP

next:
	VMOVUPD      (SI), Y3
	VMOVUPD      (SI)(R8*1), Y6
	VMOVUPD      (SI)(R8*2), Y7
	VADDPD       (SI)(R8*4), Y6, Y1
	VSUBPD       (SI)(R8*4), Y6, Y6
	VADDPD       (SI)(R10*1), Y7, Y2
	VSUBPD       (SI)(R10*1), Y7, Y7
	VADDPD       Y2, Y1, Y0
	VADDPD       Y3, Y0, Y0
	VMOVAPD      Y3, Y4
	VFMADD231PD  Y8, Y1, Y4
	VFMADD231PD  Y10, Y2, Y4
	VFMADD231PD  Y10, Y1, Y3
	VFMADD231PD  Y8, Y2, Y3
	VMULPD       Y9, Y6, Y5
	VFMADD231PD  Y11, Y7, Y5
	VMULPD       Y11, Y6, Y6
	VFNMADD231PD Y9, Y7, Y6
	TIMES_MINUS_I(Y5)
	TIMES_MINUS_I(Y6)
	VSUBPD       Y5, Y4, Y1
	VADDPD       Y5, Y4, Y4
	VSUBPD       Y6, Y3, Y2
	VADDPD       Y6, Y3, Y3
	TWIDDLES
	TWIDDLE(Y1, 0(BX), 8(BX))
	TWIDDLE(Y2, 16(BX), 24(BX))
	TWIDDLE(Y3, 32(BX), 40(BX))
	TWIDDLE(Y4, 48(BX), 56(BX))

store:
	VMOVUPD Y0, (DI)
	VMOVUPD Y1, (DI)(R9*1)
	VMOVUPD Y2, (DI)(R9*2)
	VMOVUPD Y3, (DI)(R11*1)
	VMOVUPD Y4, (DI)(R9*4)
	NEXT_VECTOR
	LEAQ    (DI)(R9*4), DI
	NEXT_GROUP($64)

// The frame starts with the sum and the difference of each input and its mirror image. R10 and R11 go towards each other
// over the inputs, and then over the outputs. R14 is the index of an output's twiddle, in bytes.
TEXT ·radixOdd(SB), 0, $1944-56
	PASS
	MOVQ  radix+48(FP), AX
	DECQ  AX
	MOVQ  AX, DX
	IMULQ R8, DX
	MOVQ  DX, lastInput-8(SP)
	MOVQ  AX, DX
	IMULQ R9, DX
	MOVQ  DX, lastOutput-16(SP)
	SHLQ  $4, AX
	MOVQ  AX, twiddleBytes-24(SP)
	GROUP

next:
	VMOVUPD (SI), Y7
	VMOVAPD Y7, Y0
	MOVQ    R8, R10
	MOVQ    lastInput-8(SP), R11
	MOVQ    SP, AX

pair:
	VMOVUPD (SI)(R10*1), Y2
	VADDPD  (SI)(R11*1), Y2, Y1
	VSUBPD  (SI)(R11*1), Y2, Y2
	VADDPD  Y1, Y0, Y0
	VMOVUPD Y1, (AX)
	VMOVUPD Y2, 32(AX)
	ADDQ    $64, AX
	ADDQ    R8, R10
	SUBQ    R8, R11
	CMPQ    R10, R11
	JLT     pair
	VMOVUPD Y0, (DI)
	MOVQ    R9, R10
	MOVQ    lastOutput-16(SP), R11
	MOVQ    roots+40(FP), DX
	XORL    R14, R14

output:
	VMOVAPD Y7, Y0
	VXORPD  Y3, Y3, Y3
	MOVQ    SP, R15

term:
	VBROADCASTSD 0(DX), Y4
	VBROADCASTSD 8(DX), Y5
	VFMADD231PD  (R15), Y4, Y0
	VFMADD231PD  32(R15), Y5, Y3
	ADDQ         $16, DX
	ADDQ         $64, R15
	CMPQ         R15, AX
	JNE          term
	TIMES_MINUS_I(Y3)
	VSUBPD       Y3, Y0, Y1
	VADDPD       Y3, Y0, Y2
	TWIDDLES
	MOVQ         twiddleBytes-24(SP), R15
	SUBQ         R14, R15
	TWIDDLE(Y1, 0(BX)(R14*1), 8(BX)(R14*1))
	TWIDDLE(Y2, -16(BX)(R15*1), -8(BX)(R15*1))

store:
	VMOVUPD Y1, (DI)(R10*1)
	VMOVUPD Y2, (DI)(R11*1)
	ADDQ    $16, R14
	ADDQ    R9, R10
	SUBQ    R9, R11
	CMPQ    R10, R11
	JLT     output
	NEXT_VECTOR
	ADDQ    lastOutput-16(SP), DI
	NEXT_GROUP(twiddleBytes-24(SP))

DATA one<>+0(SB)/8, $1.0
GLOBL one<>(SB), RODATA|NOPTR, $8

TEXT ·mulComplex(SB), NOSPLIT, $0-48
	MOVQ        dst+0(FP), DI
	MOVQ        a+8(FP), SI
	MOVQ        b+16(FP), BX
	MOVQ        n+24(FP), CX
	VMOVSD      one<>(SB), X15
	VMOVHPD     sign+32(FP), X15, X15
	VINSERTF128 $1, X15, Y15, Y15

	BEGIN(2)
	VMULPD    (SI), Y15, Y0
	VMOVDDUP  (BX), Y1
	VPERMILPD $15, (BX), Y2
	TIMES(Y0, Y1, Y2, Y3)
	VMOVUPD   Y0, (DI)
	ADDQ      $32, SI
	ADDQ      $32, BX
	ADDQ      $32, DI
	FINISH(2, ret+40(FP))

// MIX combines Y0 and Y1 by the factor in Y2 and Y3, given Y14 = (scale, scale) and Y13 = (scale, -scale).
#define MIX \
	VMULPD Y14, Y0, Y0; \
	VMULPD Y13, Y1, Y1; \
	VSUBPD Y1, Y0, Y4; \
	VADDPD Y1, Y0, Y1; \
	TIMES(Y4, Y2, Y3, Y5); \
	VADDPD Y4, Y1, Y0; \
	VSUBPD Y4, Y1, Y1; \
	VXORPD Y15, Y1, Y1

// Rows of one number are taken two at a time, so the lower ones come in reverse.
TEXT ·mixMirrored(SB), NOSPLIT, $0-56
	MOVQ           upper+0(FP), SI
	MOVQ           lower+8(FP), DI
	MOVQ           factors+16(FP), BX
	MOVQ           rows+24(FP), CX
	MOVQ           bytes+32(FP), R9
	VBROADCASTSD   scale+40(FP), Y14
	VBROADCASTF128 imaginarySign<>(SB), Y15
	VXORPD         Y15, Y14, Y13
	CMPQ           R9, $16
	JEQ            single
	MOVQ           CX, R12

row:
	VBROADCASTSD 0(BX), Y2
	VBROADCASTSD 8(BX), Y3
	XORL         AX, AX

vector:
	VMOVUPD (SI)(AX*1), Y0
	VMOVUPD (DI)(AX*1), Y1
	MIX
	VMOVUPD Y0, (SI)(AX*1)
	VMOVUPD Y1, (DI)(AX*1)
	ADDQ    $32, AX
	CMPQ    AX, R9
	JLT     vector
	ADDQ    R9, SI
	SUBQ    R9, DI
	ADDQ    $16, BX
	DECQ    R12
	JNZ     row
	JMP     done

single:
	BEGIN(2)
	VMOVUPD   (SI), Y0
	VPERMPD   $0x4e, -16(DI), Y1
	VMOVDDUP  (BX), Y2
	VPERMILPD $15, (BX), Y3
	MIX
	VPERMPD   $0x4e, Y1, Y1
	VMOVUPD   Y0, (SI)
	VMOVUPD   Y1, -16(DI)
	ADDQ      $32, SI
	SUBQ      $32, DI
	ADDQ      $32, BX
	FINISH(2, ret+48(FP))

TEXT ·gatherF32(SB), NOSPLIT, $0-48
	POINTS
	VMOVSD    (BX), X0
	VMOVHPD   (BX)(R9*1), X0, X0
	VCVTPS2PD X0, Y0
	VMULPD    Y15, Y0, Y0
	VMOVUPD   Y0, (AX)
	NEXT_PAIR

TEXT ·gatherF64(SB), NOSPLIT, $0-48
	POINTS
	VMOVUPD     (BX), X0
	VINSERTF128 $1, (BX)(R9*1), Y0, Y0
	VMULPD      Y15, Y0, Y0
	VMOVUPD     Y0, (AX)
	NEXT_PAIR

TEXT ·scatterF32(SB), NOSPLIT, $0-48
	POINTS
	VMULPD     (AX), Y15, Y0
	VCVTPD2PSY Y0, X0
	VMOVSD     X0, (BX)
	VMOVHPD    X0, (BX)(R9*1)
	NEXT_PAIR

TEXT ·scatterF64(SB), NOSPLIT, $0-48
	POINTS
	VMULPD       (AX), Y15, Y0
	VMOVUPD      X0, (BX)
	VEXTRACTF128 $1, Y0, (BX)(R9*1)
	NEXT_PAIR
