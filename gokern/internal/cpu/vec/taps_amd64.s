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

TEXT ·addTapsF32(SB), NOSPLIT, $0-48
	ADD_TAPS(4, VBROADCASTSS, VFMADD231PS, VADDPS)

TEXT ·addTapsF64(SB), NOSPLIT, $0-48
	ADD_TAPS(8, VBROADCASTSD, VFMADD231PD, VADDPD)
