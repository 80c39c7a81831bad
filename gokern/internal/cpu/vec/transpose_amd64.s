//go:build !purego

#include "textflag.h"
#include "loop_amd64.h"

// Each step transposes a square of eight by eight, from SI to DI. Their pitches are in R9 and R8, and
// three times those in R11 and R10. DX and BX address their fifth rows.
#define BEGIN_SQUARES \
	MOVQ dst+0(FP), DI; \
	MOVQ src+8(FP), SI; \
	MOVQ n+16(FP), CX; \
	MOVQ dstPitch+24(FP), R8; \
	MOVQ srcPitch+32(FP), R9; \
	LEAQ (R8)(R8*2), R10; \
	LEAQ (R9)(R9*2), R11; \
	BEGIN(8); \
	LEAQ (SI)(R9*4), DX; \
	LEAQ (DI)(R8*4), BX

#define FINISH_SQUARES \
	ADDQ dstStep+40(FP), DI; \
	ADDQ srcStep+48(FP), SI; \
	FINISH(8, ret+56(FP))

// LOAD_HALVES puts 16 bytes of each of the first four rows in the lower halves of Y0 to Y3, and those
// of the last four in the upper halves.
#define LOAD_HALVES(offset) \
	VMOVDQU     offset(SI), X0; \
	VMOVDQU     offset(SI)(R9*1), X1; \
	VMOVDQU     offset(SI)(R9*2), X2; \
	VMOVDQU     offset(SI)(R11*1), X3; \
	VINSERTI128 $1, offset(DX), Y0, Y0; \
	VINSERTI128 $1, offset(DX)(R9*1), Y1, Y1; \
	VINSERTI128 $1, offset(DX)(R9*2), Y2, Y2; \
	VINSERTI128 $1, offset(DX)(R11*1), Y3, Y3

// INTERLEAVE zips Y0 to Y3, by elements and then by pairs, so that each half holds whole columns.
#define INTERLEAVE(low, high, lowPairs, highPairs) \
	low       Y1, Y0, Y4; \
	high      Y1, Y0, Y5; \
	low       Y3, Y2, Y6; \
	high      Y3, Y2, Y7; \
	lowPairs  Y6, Y4, Y0; \
	highPairs Y6, Y4, Y1; \
	lowPairs  Y7, Y5, Y2; \
	highPairs Y7, Y5, Y3

#define FOUR_COLUMNS(offset, rows) \
	LOAD_HALVES(offset); \
	INTERLEAVE(VPUNPCKLDQ, VPUNPCKHDQ, VPUNPCKLQDQ, VPUNPCKHQDQ); \
	VMOVDQU Y0, (rows); \
	VMOVDQU Y1, (rows)(R8*1); \
	VMOVDQU Y2, (rows)(R8*2); \
	VMOVDQU Y3, (rows)(R10*1)

// TWO_COLUMNS stores the columns of 16-bit elements of which each half of y holds a half.
#define TWO_COLUMNS(y, first, second) \
	VPERMQ       $0xd8, y, Y4; \
	VMOVDQU      X4, first; \
	VEXTRACTI128 $1, Y4, second

// WIDE_COLUMNS stores two columns of 64-bit elements.
#define WIDE_COLUMNS(offset, first, second) \
	LOAD_HALVES(offset); \
	VPUNPCKLQDQ  Y1, Y0, Y4; \
	VPUNPCKHQDQ  Y1, Y0, Y5; \
	VPUNPCKLQDQ  Y3, Y2, Y6; \
	VPUNPCKHQDQ  Y3, Y2, Y7; \
	WIDE_COLUMN(Y4, Y6, first); \
	WIDE_COLUMN(Y5, Y7, second)

#define WIDE_COLUMN(y, z, row) \
	VPERM2I128 $0x20, z, y, Y0; \
	VPERM2I128 $0x31, z, y, Y1; \
	LEAQ       row, R12; \
	VMOVDQU    Y0, (R12); \
	VMOVDQU    Y1, 32(R12)

TEXT ·transpose16(SB), NOSPLIT, $0-64
	BEGIN_SQUARES
	LOAD_HALVES(0)
	INTERLEAVE(VPUNPCKLWD, VPUNPCKHWD, VPUNPCKLDQ, VPUNPCKHDQ)
	TWO_COLUMNS(Y0, (DI), (DI)(R8*1))
	TWO_COLUMNS(Y1, (DI)(R8*2), (DI)(R10*1))
	TWO_COLUMNS(Y2, (BX), (BX)(R8*1))
	TWO_COLUMNS(Y3, (BX)(R8*2), (BX)(R10*1))
	FINISH_SQUARES

TEXT ·transpose32(SB), NOSPLIT, $0-64
	BEGIN_SQUARES
	FOUR_COLUMNS(0, DI)
	FOUR_COLUMNS(16, BX)
	FINISH_SQUARES

TEXT ·transpose64(SB), NOSPLIT, $0-64
	BEGIN_SQUARES
	WIDE_COLUMNS(0, (DI), (DI)(R8*1))
	WIDE_COLUMNS(16, (DI)(R8*2), (DI)(R10*1))
	WIDE_COLUMNS(32, (BX), (BX)(R8*1))
	WIDE_COLUMNS(48, (BX)(R8*2), (BX)(R10*1))
	FINISH_SQUARES
