//go:build !purego

#include "go_asm.h"
#include "textflag.h"
#include "loop_amd64.h"

// Each 128-bit half holds four pixels, and one shuffle for each channel spreads it over the lanes.
DATA pixelInHalf<>+0(SB)/8, $0x0000000100000000
DATA pixelInHalf<>+8(SB)/8, $0x0000000300000002
GLOBL pixelInHalf<>(SB), RODATA|NOPTR, $16

// SELECTOR makes the shuffle that takes one channel of each pixel, given the pixels' offsets in Y1.
// An index of 0x80 gives a zero byte.
#define SELECTOR(channel, y) \
	MOVL         $(0x80808000+channel), AX; \
	VMOVD        AX, X0; \
	VPBROADCASTD X0, y; \
	VPADDD       Y1, y, y

TEXT ·mixPixels(SB), NOSPLIT, $0-48
	MOVQ dst+0(FP), DI
	MOVQ pixels+8(FP), SI
	MOVQ n+16(FP), CX
	MOVQ step+24(FP), DX
	MOVQ m+32(FP), BX

	VBROADCASTI128 pixelInHalf<>(SB), Y0
	VMOVD          DX, X1
	VPBROADCASTD   X1, Y1
	VPMULLD        Y0, Y1, Y1
	SELECTOR(0, Y4)
	SELECTOR(1, Y5)
	SELECTOR(2, Y6)
	VPBROADCASTD   (Mix_Weights+0)(BX), Y7
	VPBROADCASTD   (Mix_Weights+4)(BX), Y8
	VPBROADCASTD   (Mix_Weights+8)(BX), Y9
	VPBROADCASTD   Mix_Bias(BX), Y10
	VPBROADCASTD   Mix_Shift(BX), Y11

	BEGIN(8)
	VMOVDQU     (SI), X2
	VINSERTI128 $1, (SI)(DX*4), Y2, Y2
	LEAQ        (SI)(DX*8), SI
	VPSHUFB     Y4, Y2, Y0
	VPSHUFB     Y5, Y2, Y1
	VPSHUFB     Y6, Y2, Y2
	VPMULLD     Y7, Y0, Y0
	VPMULLD     Y8, Y1, Y1
	VPMULLD     Y9, Y2, Y2
	VPADDD      Y1, Y0, Y0
	VPADDD      Y10, Y2, Y2
	VPADDD      Y2, Y0, Y0
	VPSRLVD     Y11, Y0, Y0
	PACK_BYTES
	VMOVQ       X0, (DI)(AX*1)
	FINISH(8, ret+40(FP))
