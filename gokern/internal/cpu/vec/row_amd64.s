//go:build !purego

#include "textflag.h"
#include "loop_amd64.h"

// AFFINE works on float64, given the instruction that loads four elements as such.

#define STORE_F32(y, x, address) VCVTPD2PSY y, x; VMOVUPS x, address
#define STORE_F64(y, x, address) VMOVUPD y, address

#define AFFINE(load, store, size) \
	MOVQ         dst+0(FP), DI; \
	MOVQ         a+8(FP), SI; \
	MOVQ         n+16(FP), CX; \
	VBROADCASTSD shift+24(FP), Y8; \
	VBROADCASTSD factor+32(FP), Y9; \
	VBROADCASTSD offset+40(FP), Y10; \
	BEGIN(8); \
	load         (SI)(AX*size), Y0; \
	load         (4*size)(SI)(AX*size), Y1; \
	VSUBPD       Y8, Y0, Y0; \
	VSUBPD       Y8, Y1, Y1; \
	VMULPD       Y9, Y0, Y0; \
	VMULPD       Y9, Y1, Y1; \
	VADDPD       Y10, Y0, Y0; \
	VADDPD       Y10, Y1, Y1; \
	store(Y0, X0, (DI)(AX*size)); \
	store(Y1, X1, (4*size)(DI)(AX*size)); \
	FINISH(8, ret+48(FP))

// A reduction takes four vectors a step, each into its own accumulator, to hide the latency of the
// arithmetic; then single vectors while any are left. take(address, i, j) adds a vector to the
// accumulators i and j.
#define REDUCE(take, lanes, size) \
	MOVQ    a+0(FP), SI; \
	MOVQ    n+8(FP), CX; \
	XORL    AX, AX; \
	MOVQ    CX, BX; \
	ANDQ    $-(lanes), CX; \
	ANDQ    $-(4*lanes), BX; \
	JZ      single; \
	PCALIGN $32; \
four: \
	take((SI)(AX*size), Y0, Y4); \
	take((lanes*size)(SI)(AX*size), Y1, Y5); \
	take((2*lanes*size)(SI)(AX*size), Y2, Y6); \
	take((3*lanes*size)(SI)(AX*size), Y3, Y7); \
	ADDQ    $(4*lanes), AX; \
	CMPQ    AX, BX; \
	JLT     four; \
single: \
	CMPQ    AX, CX; \
	JGE     reduced; \
	take((SI)(AX*size), Y0, Y4); \
	ADDQ    $(lanes), AX; \
	JMP     single; \
reduced:

// FOLD combines four accumulators into the lower half, x, of the first.
#define FOLD(op, x, first, second, third, fourth) \
	op           second, first, first; \
	op           fourth, third, third; \
	op           third, first, first; \
	VEXTRACTF128 $1, first, X8; \
	op           X8, x, x

// FOLD_PAIR combines the two float64 in x, and stores the result.
#define FOLD_PAIR(op, x, result) \
	VUNPCKHPD x, x, X8; \
	op        X8, x, x; \
	VMOVSD    x, result

#define ADD_MOMENTS(address, sums, squared) \
	VCVTPS2PD   address, Y8; \
	VSUBPD      Y9, Y8, Y8; \
	VADDPD      Y8, sums, sums; \
	VFMADD231PD Y8, Y8, squared

#define CLEAR(p, q, r, s) VXORPD p, p, p; VXORPD q, q, q; VXORPD r, r, r; VXORPD s, s, s

// Beside a NaN, the maximum is the operand that is written first: the accumulator.
#define RAISE_F32(address, i, j) VMOVUPS address, Y8; VMAXPS i, Y8, i
#define RAISE_F64(address, i, j) VMOVUPD address, Y8; VMAXPD i, Y8, i

// BEGIN_MAX makes -Inf in the accumulators, by clearing the fraction of a word of ones.
#define BEGIN_MAX(shiftLeft, fraction) \
	VPCMPEQD  Y8, Y8, Y8; \
	shiftLeft $(fraction), Y8, Y0; \
	VMOVAPS   Y0, Y1; \
	VMOVAPS   Y0, Y2; \
	VMOVAPS   Y0, Y3

#define FINISH_MAX \
	FOLD_PAIR(VMAXPD, X0, most+24(FP)); \
	MOVQ CX, done+16(FP); \
	VZEROUPPER; \
	RET

#define SUM_F32(address, i, j) VADDPS address, i, i
#define SUM_F64(address, i, j) VADDPD address, i, i

// EXTREME also sets every bit of j's lanes that have met a NaN.
#define EXTREME(op, compare, address, i, j) \
	VMOVUPS address, Y8; \
	op      Y8, i, i; \
	compare $3, Y8, Y8, Y8; \
	VORPS   Y8, j, j

#define GREATEST_F32(address, i, j) EXTREME(VMAXPS, VCMPPS, address, i, j)
#define GREATEST_F64(address, i, j) EXTREME(VMAXPD, VCMPPD, address, i, j)
#define LEAST_F32(address, i, j)    EXTREME(VMINPS, VCMPPS, address, i, j)
#define LEAST_F64(address, i, j)    EXTREME(VMINPD, VCMPPD, address, i, j)

// FIND starts from the run's last vector, and so takes all of it. It leaves the candidates in X0, and the NaNs' marks in X4.
#define FIND(take, op, lanes, size) \
	MOVQ    a+0(FP), SI; \
	MOVQ    n+8(FP), DX; \
	CLEAR(Y4, Y5, Y6, Y7); \
	VMOVUPS -32(SI)(DX*size), Y0; \
	take(Y0, Y0, Y4); \
	VMOVAPS Y0, Y1; \
	VMOVAPS Y0, Y2; \
	VMOVAPS Y0, Y3; \
	REDUCE(take, lanes, size); \
	MOVQ    DX, CX; \
	FOLD(op, X0, Y0, Y1, Y2, Y3); \
	FOLD(VORPS, X4, Y4, Y5, Y6, Y7)

// WIDEN combines the four float32 in X0 into two float64.
#define WIDEN(op) \
	VUNPCKHPD X0, X0, X8; \
	op        X8, X0, X0; \
	VCVTPS2PD X0, X0

// FINISH_FOUND combines the two float64 in X0, and makes that NaN if X4 has a mark.
#define FINISH_FOUND(op) \
	VUNPCKHPD X0, X0, X8; \
	op        X8, X0, X0; \
	VMOVQ     X0, AX; \
	MOVQ      $-1, BX; \
	VPTEST    X4, X4; \
	CMOVQNE   BX, AX; \
	MOVQ      AX, found+24(FP); \
	MOVQ      CX, done+16(FP); \
	VZEROUPPER; \
	RET

#define SUM(take, op, lanes, size) \
	CLEAR(Y0, Y1, Y2, Y3); \
	VXORPS X4, X4, X4; \
	REDUCE(take, lanes, size); \
	FOLD(op, X0, Y0, Y1, Y2, Y3)

TEXT ·affineF32(SB), NOSPLIT, $0-56
	AFFINE(VCVTPS2PD, STORE_F32, 4)

TEXT ·affineF64(SB), NOSPLIT, $0-56
	AFFINE(VMOVUPD, STORE_F64, 8)

TEXT ·momentsF32(SB), NOSPLIT, $0-48
	VBROADCASTSD centre+16(FP), Y9
	CLEAR(Y0, Y1, Y2, Y3)
	CLEAR(Y4, Y5, Y6, Y7)
	REDUCE(ADD_MOMENTS, 4, 4)
	FOLD(VADDPD, X0, Y0, Y1, Y2, Y3)
	FOLD(VADDPD, X4, Y4, Y5, Y6, Y7)
	FOLD_PAIR(VADDPD, X0, sum+32(FP))
	FOLD_PAIR(VADDPD, X4, squares+40(FP))
	MOVQ         CX, done+24(FP)
	VZEROUPPER
	RET

// TWO_SUM adds a term to a sum, and what that rounds off to lost. It changes the term.
#define TWO_SUM(term, sum, lost) \
	VADDPD  term, sum, Y4; \
	VSUBPD  sum, Y4, Y5; \
	VSUBPD  Y5, term, term; \
	VSUBPD  Y5, Y4, Y5; \
	VSUBPD  Y5, sum, Y5; \
	VADDPD  term, Y5, Y5; \
	VADDPD  Y5, lost, lost; \
	VMOVAPD Y4, sum

TEXT ·compensatedF64(SB), NOSPLIT, $0-40
	MOVQ         a+0(FP), SI
	MOVQ         n+8(FP), CX
	VBROADCASTSD centre+16(FP), Y9
	MOVQ         lanes+24(FP), DI
	CLEAR(Y0, Y1, Y2, Y3)
	BEGIN(4)
	VMOVUPD      (SI)(AX*8), Y6
	VSUBPD       Y9, Y6, Y6
	VMULPD       Y6, Y6, Y7
	TWO_SUM(Y6, Y0, Y2)
	TWO_SUM(Y7, Y1, Y3)
	VMOVUPD      Y0, (DI)
	VMOVUPD      Y1, 32(DI)
	VMOVUPD      Y2, 64(DI)
	VMOVUPD      Y3, 96(DI)
	FINISH(4, ret+32(FP))

TEXT ·maxF32(SB), NOSPLIT, $0-32
	BEGIN_MAX(VPSLLD, 23)
	REDUCE(RAISE_F32, 8, 4)
	FOLD(VMAXPS, X0, Y0, Y1, Y2, Y3)
	VUNPCKHPD X0, X0, X8
	VMAXPS    X8, X0, X0
	VCVTPS2PD X0, X0
	FINISH_MAX

TEXT ·maxF64(SB), NOSPLIT, $0-32
	BEGIN_MAX(VPSLLQ, 52)
	REDUCE(RAISE_F64, 4, 8)
	FOLD(VMAXPD, X0, Y0, Y1, Y2, Y3)
	FINISH_MAX

TEXT ·sumF32(SB), NOSPLIT, $0-32
	SUM(SUM_F32, VADDPS, 8, 4)
	WIDEN(VADDPS)
	FINISH_FOUND(VADDPD)

TEXT ·sumF64(SB), NOSPLIT, $0-32
	SUM(SUM_F64, VADDPD, 4, 8)
	FINISH_FOUND(VADDPD)

TEXT ·greatestF32(SB), NOSPLIT, $0-32
	FIND(GREATEST_F32, VMAXPS, 8, 4)
	WIDEN(VMAXPS)
	FINISH_FOUND(VMAXPD)

TEXT ·greatestF64(SB), NOSPLIT, $0-32
	FIND(GREATEST_F64, VMAXPD, 4, 8)
	FINISH_FOUND(VMAXPD)

TEXT ·leastF32(SB), NOSPLIT, $0-32
	FIND(LEAST_F32, VMINPS, 8, 4)
	WIDEN(VMINPS)
	FINISH_FOUND(VMINPD)

TEXT ·leastF64(SB), NOSPLIT, $0-32
	FIND(LEAST_F64, VMINPD, 4, 8)
	FINISH_FOUND(VMINPD)
