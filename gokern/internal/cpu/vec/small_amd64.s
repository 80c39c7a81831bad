//go:build !purego

#include "go_asm.h"
#include "textflag.h"

#define FIELD(matrix, field) (matrix+field)(AX)

// START points a register at matrix R13 of a batch.
#define START(matrix, to) \
	MOVQ  FIELD(matrix, Batch_Next), to; \
	IMULQ R13, to; \
	ADDQ  FIELD(matrix, Batch_Data), to

#define ROW_STEP(broadcast, fma, element, left, right) \
	broadcast element, Y10; \
	fma       Y8, Y10, left; \
	fma       Y9, Y10, right

// ROW_END stores a row, and leaves the matrix if that was its last.
#define ROW_END(left, right) \
	VMOVUPS left, (DI); \
	VMOVUPS right, 32(DI); \
	ADDQ    FIELD(smallStrip_c, Batch_Row), DI; \
	DECQ    BX; \
	JZ      done

// SMALL computes four rows by two vectors at a time. R14 addresses the first of those rows of a, and R8 to R10 are the
// offsets of the others, or zero for those beyond the BX that are left. R15 addresses b, and DI c.
#define SMALL(broadcast, fma) \
	MOVQ    smallStrip_mask(AX), CX; \
	VMOVUPS (CX), Y11; \
	VMOVUPS 32(CX), Y12; \
	MOVQ    FIELD(smallStrip_a, Batch_Col), R11; \
	MOVQ    FIELD(smallStrip_b, Batch_Row), R12; \
	XORL    R13, R13; \
matrix: \
	START(smallStrip_a, R14); \
	START(smallStrip_b, R15); \
	START(smallStrip_c, DI); \
	MOVQ    smallStrip_rows(AX), BX; \
rows: \
	MOVQ    R14, SI; \
	MOVQ    R15, DX; \
	MOVQ    FIELD(smallStrip_a, Batch_Row), R8; \
	LEAQ    (R8)(R8*1), R9; \
	LEAQ    (R8)(R8*2), R10; \
	LEAQ    (R14)(R8*4), R14; \
	XORL    CX, CX; \
	CMPQ    BX, $2; \
	CMOVQLT CX, R8; \
	CMOVQLE CX, R9; \
	CMPQ    BX, $4; \
	CMOVQLT CX, R10; \
	MOVQ    smallStrip_depth(AX), CX; \
	VXORPS  X0, X0, X0; \
	VXORPS  X1, X1, X1; \
	VXORPS  X2, X2, X2; \
	VXORPS  X3, X3, X3; \
	VXORPS  X4, X4, X4; \
	VXORPS  X5, X5, X5; \
	VXORPS  X6, X6, X6; \
	VXORPS  X7, X7, X7; \
next: \
	VMASKMOVPS (DX), Y11, Y8; \
	VMASKMOVPS 32(DX), Y12, Y9; \
	ROW_STEP(broadcast, fma, (SI), Y0, Y1); \
	ROW_STEP(broadcast, fma, (SI)(R8*1), Y2, Y3); \
	ROW_STEP(broadcast, fma, (SI)(R9*1), Y4, Y5); \
	ROW_STEP(broadcast, fma, (SI)(R10*1), Y6, Y7); \
	ADDQ    R11, SI; \
	ADDQ    R12, DX; \
	DECQ    CX; \
	JNZ     next; \
	ROW_END(Y0, Y1); \
	ROW_END(Y2, Y3); \
	ROW_END(Y4, Y5); \
	ROW_END(Y6, Y7); \
	JMP     rows; \
done: \
	INCQ    R13; \
	CMPQ    R13, smallStrip_count(AX); \
	JLT     matrix; \
	VZEROUPPER; \
	RET

TEXT ·smallF32(SB), NOSPLIT, $0-128
	LEAQ strip+0(FP), AX
	SMALL(VBROADCASTSS, VFMADD231PS)

TEXT ·smallF64(SB), NOSPLIT, $0-128
	LEAQ strip+0(FP), AX
	SMALL(VBROADCASTSD, VFMADD231PD)
