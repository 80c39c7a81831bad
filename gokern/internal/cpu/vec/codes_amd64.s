//go:build !purego

#include "go_asm.h"
#include "textflag.h"
#include "loop_amd64.h"

#define VECTOR(widen, convert, wide, sub, mul, size, i, zero, scale) \
	widen   (i*32/size)(SI)(DX*1), wide; \
	convert wide, Y8; \
	sub     zero, Y8, Y8; \
	mul     scale, Y8, Y8; \
	VMOVUPS Y8, (i*32)(DI)

// DEQUANTIZE takes four vectors of each line in turn, with their zero points and scales in registers. AX is their place.
#define DEQUANTIZE(widen, convert, wide, sub, mul, size) \
	MOVQ    zeros+16(FP), R8; \
	MOVQ    scales+24(FP), R9; \
	XORL    AX, AX; \
strip: \
	MOVQ    dst+0(FP), DI; \
	MOVQ    codes+8(FP), SI; \
	MOVQ    starts+32(FP), BX; \
	MOVQ    lines+40(FP), CX; \
	LEAQ    (DI)(AX*size), DI; \
	ADDQ    AX, SI; \
	VMOVUPS (R8)(AX*size), Y0; \
	VMOVUPS 32(R8)(AX*size), Y1; \
	VMOVUPS 64(R8)(AX*size), Y2; \
	VMOVUPS 96(R8)(AX*size), Y3; \
	VMOVUPS (R9)(AX*size), Y4; \
	VMOVUPS 32(R9)(AX*size), Y5; \
	VMOVUPS 64(R9)(AX*size), Y6; \
	VMOVUPS 96(R9)(AX*size), Y7; \
	PCALIGN $32; \
line: \
	MOVQ    (BX), DX; \
	VECTOR(widen, convert, wide, sub, mul, size, 0, Y0, Y4); \
	VECTOR(widen, convert, wide, sub, mul, size, 1, Y1, Y5); \
	VECTOR(widen, convert, wide, sub, mul, size, 2, Y2, Y6); \
	VECTOR(widen, convert, wide, sub, mul, size, 3, Y3, Y7); \
	ADDQ    $8, BX; \
	ADDQ    $(const_CodeLine*size), DI; \
	DECQ    CX; \
	JNZ     line; \
	ADDQ    $(128/size), AX; \
	CMPQ    AX, $const_CodeLine; \
	JLT     strip; \
	VZEROUPPER; \
	RET

TEXT ·dequantizeF32(SB), NOSPLIT, $0-48
	DEQUANTIZE(VPMOVZXBD, VCVTDQ2PS, Y8, VSUBPS, VMULPS, 4)

TEXT ·dequantizeF64(SB), NOSPLIT, $0-48
	DEQUANTIZE(VPMOVZXBD, VCVTDQ2PD, X8, VSUBPD, VMULPD, 8)

// SPREAD stores the nibbles of the byte that each 16 bits of y hold. Y4 has the low nibble of every byte.
#define SPREAD(y, to) \
	VPSLLW  $4, y, Y2; \
	VPOR    Y2, y, y; \
	VPAND   Y4, y, y; \
	VMOVDQU y, (to)(AX*1)

TEXT ·splitNibbles(SB), NOSPLIT, $0-40
	MOVQ         even+0(FP), DI
	MOVQ         odd+8(FP), DX
	MOVQ         src+16(FP), SI
	MOVQ         n+24(FP), CX
	MOVL         $15, AX
	VMOVD        AX, X4
	VPBROADCASTB X4, Y4
	VPCMPEQD     Y3, Y3, Y3
	VPSRLW       $8, Y3, Y3
	BEGIN(32)
	VMOVDQU      (SI)(AX*1), Y1
	VPAND        Y3, Y1, Y0
	VPSRLW       $8, Y1, Y1
	SPREAD(Y0, DI)
	SPREAD(Y1, DX)
	FINISH(32, ret+32(FP))
