//go:build !purego

#include "textflag.h"
#include "loop_amd64.h"

// Each routine takes a row as float64: four elements at a time, and then the last few singly.

#define FOUR_F32 VCVTPS2PD (SI)(AX*4), Y8
#define FOUR_F64 VMOVUPD (SI)(AX*8), Y8
#define ONE_F32  VCVTSS2SD (SI)(AX*4), X14, X8
#define ONE_F64  VMOVSD (SI)(AX*8), X8

// ROWS runs start before a row, and end after it. fold follows the vectors, if there were any. SI addresses the row.
#define ROWS(size, start, four, fold, one, end) \
	MOVQ   a+0(FP), SI; \
	MOVQ   rows+8(FP), DX; \
	MOVQ   cols+16(FP), CX; \
	MOVQ   CX, BX; \
	ANDQ   $-4, BX; \
	VXORPD X14, X14, X14; \
row: \
	start; \
	XORL   AX, AX; \
	TESTQ  BX, BX; \
	JZ     single; \
vector: \
	four; \
	ADDQ   $4, AX; \
	CMPQ   AX, BX; \
	JLT    vector; \
	fold; \
	CMPQ   AX, CX; \
	JGE    done; \
single: \
	one; \
	INCQ   AX; \
	CMPQ   AX, CX; \
	JLT    single; \
done: \
	end; \
	LEAQ   (SI)(CX*size), SI; \
	DECQ   DX; \
	JNZ    row; \
	VZEROUPPER; \
	RET

#define FOLD(op, y, x) \
	VEXTRACTF128 $1, y, X8; \
	op           X8, x, x; \
	VUNPCKHPD    x, x, X8; \
	op           X8, x, x

#define PUT(x, to)          VMOVSD x, (to); ADDQ $8, to
#define TAKE(from, step, y) VBROADCASTSD (from), y; ADDQ step, from

// Beside a NaN, the maximum is the operand that is written first: the accumulator. Y1 is -Inf.
#define START_MAX       VMOVAPD Y1, Y0
#define RAISE(load, acc, x) load; VMAXPD acc, x, acc

#define MAX(size, four, one) \
	MOVQ     most+24(FP), DI; \
	VPCMPEQD Y1, Y1, Y1; \
	VPSLLQ   $52, Y1, Y1; \
	ROWS(size, START_MAX, RAISE(four, Y0, Y8), FOLD(VMAXPD, Y0, X0), RAISE(one, X0, X8), PUT(X0, DI))

#define START_MOMENTS TAKE(R9, R10, Y2); VXORPD X0, X0, X0; VXORPD X1, X1, X1
#define FOLD_MOMENTS  FOLD(VADDPD, Y0, X0); FOLD(VADDPD, Y1, X1)
#define END_MOMENTS   PUT(X0, DI); PUT(X1, R8)

#define ADD_MOMENTS(load, sub, add, fma, x, sum, squared, about) \
	load; \
	sub about, x, x; \
	add x, sum, sum; \
	fma x, x, squared

#define MOMENTS(size, four, one) \
	MOVQ sums+24(FP), DI; \
	MOVQ squares+32(FP), R8; \
	MOVQ centre_first+40(FP), R9; \
	MOVQ centre_step+48(FP), R10; \
	ROWS(size, START_MOMENTS, ADD_MOMENTS(four, VSUBPD, VADDPD, VFMADD231PD, Y8, Y0, Y1, Y2), FOLD_MOMENTS, ADD_MOMENTS(one, VSUBSD, VADDSD, VFMADD231SD, X8, X0, X1, X2), END_MOMENTS)

#define START_AFFINE     TAKE(R8, R9, Y0); TAKE(R10, R11, Y1); TAKE(R12, R13, Y2)
#define END_AFFINE(size) LEAQ (DI)(CX*size), DI
#define AFFINE_FOUR      VSUBPD Y0, Y8, Y8; VMULPD Y1, Y8, Y8; VADDPD Y2, Y8, Y8
#define AFFINE_ONE       VSUBSD X0, X8, X8; VMULSD X1, X8, X8; VADDSD X2, X8, X8
#define AFFINE_FOUR_F32  FOUR_F32; AFFINE_FOUR; VCVTPD2PSY Y8, X8; VMOVUPS X8, (DI)(AX*4)
#define AFFINE_FOUR_F64  FOUR_F64; AFFINE_FOUR; VMOVUPD Y8, (DI)(AX*8)
#define AFFINE_ONE_F32   ONE_F32; AFFINE_ONE; VCVTSD2SS X8, X8, X8; VMOVSS X8, (DI)(AX*4)
#define AFFINE_ONE_F64   ONE_F64; AFFINE_ONE; VMOVSD X8, (DI)(AX*8)

#define AFFINE(size, four, one) \
	MOVQ dst+24(FP), DI; \
	MOVQ shift_first+32(FP), R8; \
	MOVQ shift_step+40(FP), R9; \
	MOVQ factor_first+48(FP), R10; \
	MOVQ factor_step+56(FP), R11; \
	MOVQ offset_first+64(FP), R12; \
	MOVQ offset_step+72(FP), R13; \
	ROWS(size, START_AFFINE, four, NOP, one, END_AFFINE(size))

TEXT ·maxOfRowsF32(SB), NOSPLIT, $0-32
	MAX(4, FOUR_F32, ONE_F32)

TEXT ·maxOfRowsF64(SB), NOSPLIT, $0-32
	MAX(8, FOUR_F64, ONE_F64)

TEXT ·momentsOfRowsF32(SB), NOSPLIT, $0-56
	MOMENTS(4, FOUR_F32, ONE_F32)

TEXT ·momentsOfRowsF64(SB), NOSPLIT, $0-56
	MOMENTS(8, FOUR_F64, ONE_F64)

TEXT ·affineRowsF32(SB), NOSPLIT, $0-80
	AFFINE(4, AFFINE_FOUR_F32, AFFINE_ONE_F32)

TEXT ·affineRowsF64(SB), NOSPLIT, $0-80
	AFFINE(8, AFFINE_FOUR_F64, AFFINE_ONE_F64)

TEXT ·inverseRoots(SB), NOSPLIT, $0-40
	MOVQ         a+0(FP), SI
	MOVQ         n+8(FP), CX
	VBROADCASTSD divisor+16(FP), Y2
	VBROADCASTSD offset+24(FP), Y3
	MOVQ         $0x3ff0000000000000, AX // 1.0
	VMOVQ        AX, X1
	VBROADCASTSD X1, Y1
	BEGIN(4)
	VMOVUPD      (SI)(AX*8), Y0
	VDIVPD       Y2, Y0, Y0
	VADDPD       Y3, Y0, Y0
	VSQRTPD      Y0, Y0
	VDIVPD       Y0, Y1, Y0
	VMOVUPD      Y0, (SI)(AX*8)
	FINISH(4, ret+32(FP))
