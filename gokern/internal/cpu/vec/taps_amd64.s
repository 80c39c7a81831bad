//go:build !purego

#include "textflag.h"

// EACH applies a step to each accumulator, with its offset in a run.
#define EACH(step, op) \
	step(op, 0, Y0); \
	step(op, 32, Y1); \
	step(op, 64, Y2); \
	step(op, 96, Y3); \
	step(op, 128, Y4); \
	step(op, 160, Y5); \
	step(op, 192, Y6); \
	step(op, 224, Y7)

#define CLEAR(op, offset, y) op y, y, y

#define TERM(op, offset, y) op offset(DX), Y8, y

#define ADD_TO_DST(op, offset, y) \
	op      offset(DI), y, y; \
	VMOVUPS y, offset(DI)

#define ADD_TAPS(size, broadcast, fma, add) \
	MOVQ dst+0(FP), DI; \
	MOVQ src+8(FP), SI; \
	MOVQ starts+16(FP), R8; \
	MOVQ factors+24(FP), R9; \
	MOVQ taps+32(FP), R10; \
	MOVQ bytes+40(FP), CX; \
run: \
	EACH(CLEAR, VXORPS); \
	XORL AX, AX; \
tap: \
	MOVQ      (R8)(AX*8), DX; \
	LEAQ      (SI)(DX*size), DX; \
	broadcast (R9)(AX*size), Y8; \
	EACH(TERM, fma); \
	INCQ      AX; \
	CMPQ      AX, R10; \
	JLT       tap; \
	EACH(ADD_TO_DST, add); \
	ADDQ      $256, SI; \
	ADDQ      $256, DI; \
	SUBQ      $256, CX; \
	JGT       run; \
	VZEROUPPER; \
	RET

// WEIGHTED_SUM takes two vectors at a time, AX bytes in. The last two end with the run, and so may repeat some work.
#define WEIGHTED_SUM(fma, add) \
	MOVQ    dst+0(FP), DI; \
	MOVQ    base+8(FP), R11; \
	MOVQ    runs+16(FP), R8; \
	MOVQ    count+32(FP), R10; \
	MOVQ    pitch+40(FP), R9; \
	MOVQ    bytes+48(FP), CX; \
	SUBQ    $64, CX; \
	XORL    AX, AX; \
strip: \
	CMPQ    AX, CX; \
	CMOVQGT CX, AX; \
	MOVQ    weights+24(FP), SI; \
	ADDQ    AX, SI; \
	MOVQ    shift+56(FP), R12; \
	ADDQ    AX, R12; \
	VXORPS  X0, X0, X0; \
	VXORPS  X1, X1, X1; \
	XORL    BX, BX; \
run: \
	MOVQ    (R8)(BX*8), DX; \
	VMOVUPS (DX)(R12*1), Y2; \
	VMOVUPS 32(DX)(R12*1), Y3; \
	fma     (SI), Y2, Y0; \
	fma     32(SI), Y3, Y1; \
	ADDQ    R9, SI; \
	INCQ    BX; \
	CMPQ    BX, R10; \
	JLT     run; \
	add     (R11)(AX*1), Y0, Y0; \
	add     32(R11)(AX*1), Y1, Y1; \
	VMOVUPS Y0, (DI)(AX*1); \
	VMOVUPS Y1, 32(DI)(AX*1); \
	CMPQ    AX, CX; \
	LEAQ    64(AX), AX; \
	JLT     strip; \
	VZEROUPPER; \
	RET

TEXT ·weightedSumF32(SB), NOSPLIT, $0-64
	WEIGHTED_SUM(VFMADD231PS, VADDPS)

TEXT ·weightedSumF64(SB), NOSPLIT, $0-64
	WEIGHTED_SUM(VFMADD231PD, VADDPD)

TEXT ·addTapsF32(SB), NOSPLIT, $0-48
	ADD_TAPS(4, VBROADCASTSS, VFMADD231PS, VADDPS)

TEXT ·addTapsF64(SB), NOSPLIT, $0-48
	ADD_TAPS(8, VBROADCASTSD, VFMADD231PD, VADDPD)
