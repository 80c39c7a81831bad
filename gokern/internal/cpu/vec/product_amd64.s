//go:build !purego

#include "go_asm.h"
#include "textflag.h"
#include "loop_amd64.h"

// ROW_STEP adds one element of a, times the row of b in v0 and v1, to a row's two sums.
#define ROW_STEP(broadcast, fma, element, v0, v1, factor, left, right) \
	broadcast element, factor; \
	fma       v0, factor, left; \
	fma       v1, factor, right

// ROW_END adds a row's two sums to c, and moves DI to the next row.
#define ROW_END(add, bytes, left, right) \
	add     (DI), left, left; \
	add     bytes(DI), right, right; \
	VMOVUPS left, (DI); \
	VMOVUPS right, bytes(DI); \
	ADDQ    R8, DI

#define CLEAR(p, q, r, s) VXORPS p, p, p; VXORPS q, q, q; VXORPS r, r, r; VXORPS s, s, s

// PRODUCT computes six rows by two vectors of the given bytes, whose twelve sums hide the latency of two FMA units.
// SI and BX address the first and fourth rows of a, whose pitch is in R10, and DX addresses b. R11 counts the terms
// after the current chain.
#define PRODUCT(broadcast, fma, add, size, bytes, v0, v1, v2, v3, v4, v5, v6, v7, v8, v9, v10, v11, v12, v13, v14, v15) \
	MOVQ    cPitch+8(FP), R8; \
	MOVQ    a+16(FP), SI; \
	MOVQ    b+24(FP), DX; \
	MOVQ    bPitch+32(FP), R9; \
	MOVQ    depth+40(FP), R11; \
	IMUL3Q  $size, R11, R10; \
	LEAQ    (SI)(R10*2), BX; \
	ADDQ    R10, BX; \
chain: \
	MOVQ    c+0(FP), DI; \
	MOVL    $const_chainTerms, CX; \
	CMPQ    R11, CX; \
	CMOVQLT R11, CX; \
	SUBQ    CX, R11; \
	CLEAR(X4, X5, X6, X7); \
	CLEAR(X8, X9, X10, X11); \
	CLEAR(X12, X13, X14, X15); \
	PCALIGN $32; \
next: \
	VMOVUPS (DX), v0; \
	VMOVUPS bytes(DX), v1; \
	ROW_STEP(broadcast, fma, (SI), v0, v1, v2, v4, v5); \
	ROW_STEP(broadcast, fma, (SI)(R10*1), v0, v1, v3, v6, v7); \
	ROW_STEP(broadcast, fma, (SI)(R10*2), v0, v1, v2, v8, v9); \
	ROW_STEP(broadcast, fma, (BX), v0, v1, v3, v10, v11); \
	ROW_STEP(broadcast, fma, (BX)(R10*1), v0, v1, v2, v12, v13); \
	ROW_STEP(broadcast, fma, (BX)(R10*2), v0, v1, v3, v14, v15); \
	ADDQ    $size, SI; \
	ADDQ    $size, BX; \
	ADDQ    R9, DX; \
	DECQ    CX; \
	JNZ     next; \
	ROW_END(add, bytes, v4, v5); \
	ROW_END(add, bytes, v6, v7); \
	ROW_END(add, bytes, v8, v9); \
	ROW_END(add, bytes, v10, v11); \
	ROW_END(add, bytes, v12, v13); \
	ROW_END(add, bytes, v14, v15); \
	TESTQ   R11, R11; \
	JNZ     chain; \
	VZEROUPPER; \
	MOVQ    $(2*bytes/size), columns+48(FP); \
	RET

#define NARROW(broadcast, fma, add, size) \
	PRODUCT(broadcast, fma, add, size, 32, Y0, Y1, Y2, Y3, Y4, Y5, Y6, Y7, Y8, Y9, Y10, Y11, Y12, Y13, Y14, Y15)

#define WIDE(broadcast, fma, add, size) \
	PRODUCT(broadcast, fma, add, size, 64, Z0, Z1, Z2, Z3, Z4, Z5, Z6, Z7, Z8, Z9, Z10, Z11, Z12, Z13, Z14, Z15)

// DOT leaves the sum of four vectors of sums, folded to 16 bytes, in X0.
#define DOT(fma, add, size) \
	MOVQ    a+0(FP), SI; \
	MOVQ    b+8(FP), DX; \
	MOVQ    n+16(FP), CX; \
	VXORPS  X0, X0, X0; \
	VXORPS  X1, X1, X1; \
	VXORPS  X2, X2, X2; \
	VXORPS  X3, X3, X3; \
	BEGIN(128/size); \
	VMOVUPS (SI)(AX*size), Y4; \
	VMOVUPS 32(SI)(AX*size), Y5; \
	VMOVUPS 64(SI)(AX*size), Y6; \
	VMOVUPS 96(SI)(AX*size), Y7; \
	fma     (DX)(AX*size), Y4, Y0; \
	fma     32(DX)(AX*size), Y5, Y1; \
	fma     64(DX)(AX*size), Y6, Y2; \
	fma     96(DX)(AX*size), Y7, Y3; \
	ADDQ    $(128/size), AX; \
	CMPQ    AX, CX; \
	JLT     next; \
done: \
	add     Y1, Y0, Y0; \
	add     Y3, Y2, Y2; \
	add     Y2, Y0, Y0; \
	VEXTRACTF128 $1, Y0, X1; \
	add     X1, X0, X0; \
	VZEROUPPER; \
	MOVQ    CX, done+24(FP)

#define MASKED_STEP(fma, row, sums) \
	VMASKMOVPS (row)(AX*1), Y7, Y5; \
	fma        Y5, Y4, sums

// FOLD_FOUR leaves the sums of Y0 to Y3 in order, in X0 for float32 and in Y0 for float64.
#define FOLD_FOUR_F32 \
	VHADDPS      Y1, Y0, Y0; \
	VHADDPS      Y3, Y2, Y2; \
	VHADDPS      Y2, Y0, Y0; \
	VEXTRACTF128 $1, Y0, X1; \
	VADDPS       X1, X0, X0

#define FOLD_FOUR_F64 \
	VHADDPD    Y1, Y0, Y0; \
	VHADDPD    Y3, Y2, Y2; \
	VPERM2F128 $0x21, Y2, Y0, Y1; \
	VBLENDPD   $12, Y2, Y0, Y0; \
	VADDPD     Y1, Y0, Y0

#define NEXT_SUM_F32 VPSRLDQ $4, X0, X0
#define NEXT_SUM_F64 VPERMPD $0x39, Y0, Y0

// DOTS takes four rows at a time, at R8 to R11. Those beyond the BX that are left repeat the first. After the whole
// vectors comes a masked one, which may be empty.
#define DOTS(fma, fold, add, four, addOne, storeOne, nextSum, size) \
	MOVQ       dst+0(FP), DI; \
	MOVQ       a+8(FP), SI; \
	MOVQ       b+16(FP), R8; \
	MOVQ       pitch+24(FP), DX; \
	MOVQ       rows+32(FP), BX; \
	MOVQ       bytes+40(FP), CX; \
	MOVQ       mask+48(FP), AX; \
	MOVL       (AX), R12; \
	VMOVUPS    (AX), Y7; \
	VMASKMOVPS (SI)(CX*1), Y7, Y6; \
rows: \
	LEAQ       (R8)(DX*1), R9; \
	LEAQ       (R8)(DX*2), R10; \
	LEAQ       (R9)(DX*2), R11; \
	CMPQ       BX, $2; \
	CMOVQLT    R8, R9; \
	CMOVQLE    R8, R10; \
	CMPQ       BX, $4; \
	CMOVQLT    R8, R11; \
	CLEAR(X0, X1, X2, X3); \
	XORL       AX, AX; \
	TESTQ      CX, CX; \
	JZ         masked; \
	PCALIGN    $32; \
next: \
	VMOVUPS    (SI)(AX*1), Y4; \
	fma        (R8)(AX*1), Y4, Y0; \
	fma        (R9)(AX*1), Y4, Y1; \
	fma        (R10)(AX*1), Y4, Y2; \
	fma        (R11)(AX*1), Y4, Y3; \
	ADDQ       $32, AX; \
	CMPQ       AX, CX; \
	JLT        next; \
masked: \
	TESTL      R12, R12; \
	JZ         summed; \
	VMOVAPS    Y6, Y4; \
	MASKED_STEP(fma, R8, Y0); \
	MASKED_STEP(fma, R9, Y1); \
	MASKED_STEP(fma, R10, Y2); \
	MASKED_STEP(fma, R11, Y3); \
summed: \
	fold; \
	CMPQ       BX, $4; \
	JLT        single; \
	add        (DI), four, four; \
	VMOVUPS    four, (DI); \
	ADDQ       $(4*size), DI; \
	LEAQ       (R8)(DX*4), R8; \
	SUBQ       $4, BX; \
	JNZ        rows; \
	JMP        done; \
single: \
	addOne     (DI), X0, X1; \
	storeOne   X1, (DI); \
	nextSum; \
	ADDQ       $size, DI; \
	DECQ       BX; \
	JNZ        single; \
done: \
	VZEROUPPER; \
	RET

#define AS_SINGLES(double, y) \
	VCVTSD2SS    double, X0, X0; \
	VBROADCASTSS X0, y

#define AS_DOUBLES(double, y) VBROADCASTSD double, y

#define ADD_RUN(fma, size, run, factor) \
	fma (run)(AX*size), factor, Y0; \
	fma 32(run)(AX*size), factor, Y1

#define ADD_SCALED(broadcast, mul, fma, add, size) \
	MOVQ      dst+0(FP), DI; \
	MOVQ      a+8(FP), R8; \
	MOVQ      b+16(FP), R9; \
	MOVQ      c+24(FP), R10; \
	MOVQ      d+32(FP), R11; \
	MOVQ      n+40(FP), CX; \
	broadcast(p+48(FP), Y2); \
	broadcast(q+56(FP), Y3); \
	broadcast(r+64(FP), Y4); \
	broadcast(s+72(FP), Y5); \
	BEGIN(64/size); \
	ADD_RUN(mul, size, R8, Y2); \
	ADD_RUN(fma, size, R9, Y3); \
	ADD_RUN(fma, size, R10, Y4); \
	ADD_RUN(fma, size, R11, Y5); \
	add       (DI)(AX*size), Y0, Y0; \
	add       32(DI)(AX*size), Y1, Y1; \
	VMOVUPS   Y0, (DI)(AX*size); \
	VMOVUPS   Y1, 32(DI)(AX*size); \
	FINISH(64/size, ret+80(FP))

TEXT ·productF32(SB), NOSPLIT, $0-56
	NARROW(VBROADCASTSS, VFMADD231PS, VADDPS, 4)

TEXT ·productF64(SB), NOSPLIT, $0-56
	NARROW(VBROADCASTSD, VFMADD231PD, VADDPD, 8)

TEXT ·wideProductF32(SB), NOSPLIT, $0-56
	WIDE(VBROADCASTSS, VFMADD231PS, VADDPS, 4)

TEXT ·wideProductF64(SB), NOSPLIT, $0-56
	WIDE(VBROADCASTSD, VFMADD231PD, VADDPD, 8)

TEXT ·dotF32(SB), NOSPLIT, $0-40
	DOT(VFMADD231PS, VADDPS, 4)
	VHADDPS   X0, X0, X0
	VHADDPS   X0, X0, X0
	VCVTSS2SD X0, X0, X0
	VMOVSD    X0, sum+32(FP)
	RET

TEXT ·dotF64(SB), NOSPLIT, $0-40
	DOT(VFMADD231PD, VADDPD, 8)
	VHADDPD X0, X0, X0
	VMOVSD  X0, sum+32(FP)
	RET

TEXT ·dotsF32(SB), NOSPLIT, $0-56
	DOTS(VFMADD231PS, FOLD_FOUR_F32, VADDPS, X0, VADDSS, VMOVSS, NEXT_SUM_F32, 4)

TEXT ·dotsF64(SB), NOSPLIT, $0-56
	DOTS(VFMADD231PD, FOLD_FOUR_F64, VADDPD, Y0, VADDSD, VMOVSD, NEXT_SUM_F64, 8)

TEXT ·addScaledF32(SB), NOSPLIT, $0-88
	ADD_SCALED(AS_SINGLES, VMULPS, VFMADD231PS, VADDPS, 4)

TEXT ·addScaledF64(SB), NOSPLIT, $0-88
	ADD_SCALED(AS_DOUBLES, VMULPD, VFMADD231PD, VADDPD, 8)
