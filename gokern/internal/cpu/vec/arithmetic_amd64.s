//go:build !purego

#include "textflag.h"
#include "loop_amd64.h"

// Each step takes two vectors: with one, the loop's own instructions limit data that are in cache.

#define BINARY(op, size) \
	MOVQ    dst+0(FP), DI; \
	MOVQ    a+8(FP), SI; \
	MOVQ    b+16(FP), DX; \
	MOVQ    n+24(FP), CX; \
	BEGIN(64/size); \
	VMOVDQU (SI)(AX*size), Y0; \
	VMOVDQU 32(SI)(AX*size), Y1; \
	op      (DX)(AX*size), Y0, Y0; \
	op      32(DX)(AX*size), Y1, Y1; \
	VMOVDQU Y0, (DI)(AX*size); \
	VMOVDQU Y1, 32(DI)(AX*size); \
	FINISH(64/size, ret+32(FP))

// EXTREME sets every bit where either operand is NaN, which makes a NaN.
#define EXTREME(op, compare, size) \
	MOVQ    dst+0(FP), DI; \
	MOVQ    a+8(FP), SI; \
	MOVQ    b+16(FP), DX; \
	MOVQ    n+24(FP), CX; \
	BEGIN(32/size); \
	VMOVDQU (SI)(AX*size), Y0; \
	VMOVDQU (DX)(AX*size), Y1; \
	compare $3, Y1, Y0, Y2; \
	op      Y1, Y0, Y0; \
	VORPS   Y2, Y0, Y0; \
	VMOVDQU Y0, (DI)(AX*size); \
	FINISH(32/size, ret+32(FP))

// BEGIN_TERNARY opens a loop with a in Y0 and Y1, b at DX and c at BX.
#define BEGIN_TERNARY(size) \
	MOVQ    dst+0(FP), DI; \
	MOVQ    a+8(FP), SI; \
	MOVQ    b+16(FP), DX; \
	MOVQ    c+24(FP), BX; \
	MOVQ    n+32(FP), CX; \
	BEGIN(64/size); \
	VMOVDQU (SI)(AX*size), Y0; \
	VMOVDQU 32(SI)(AX*size), Y1

#define FINISH_TERNARY(size) \
	VMOVDQU Y0, (DI)(AX*size); \
	VMOVDQU Y1, 32(DI)(AX*size); \
	FINISH(64/size, ret+40(FP))

#define FUSED(fma132, size) \
	BEGIN_TERNARY(size); \
	VMOVDQU (BX)(AX*size), Y2; \
	VMOVDQU 32(BX)(AX*size), Y3; \
	fma132  (DX)(AX*size), Y2, Y0; \
	fma132  32(DX)(AX*size), Y3, Y1; \
	FINISH_TERNARY(size)

TEXT ·addU8(SB), NOSPLIT, $0-40
	BINARY(VPADDB, 1)

TEXT ·addI32(SB), NOSPLIT, $0-40
	BINARY(VPADDD, 4)

TEXT ·addI64(SB), NOSPLIT, $0-40
	BINARY(VPADDQ, 8)

TEXT ·addF32(SB), NOSPLIT, $0-40
	BINARY(VADDPS, 4)

TEXT ·addF64(SB), NOSPLIT, $0-40
	BINARY(VADDPD, 8)

TEXT ·mulI32(SB), NOSPLIT, $0-40
	BINARY(VPMULLD, 4)

TEXT ·mulF32(SB), NOSPLIT, $0-40
	BINARY(VMULPS, 4)

TEXT ·mulF64(SB), NOSPLIT, $0-40
	BINARY(VMULPD, 8)

TEXT ·fmaF32(SB), NOSPLIT, $0-48
	FUSED(VFMADD132PS, 4)

TEXT ·fmaF64(SB), NOSPLIT, $0-48
	FUSED(VFMADD132PD, 8)

TEXT ·mulAddF64(SB), NOSPLIT, $0-48
	BEGIN_TERNARY(8)
	VMULPD (DX)(AX*8), Y0, Y0
	VMULPD 32(DX)(AX*8), Y1, Y1
	VADDPD (BX)(AX*8), Y0, Y0
	VADDPD 32(BX)(AX*8), Y1, Y1
	FINISH_TERNARY(8)

TEXT ·maximumF32(SB), NOSPLIT, $0-40
	EXTREME(VMAXPS, VCMPPS, 4)

TEXT ·maximumF64(SB), NOSPLIT, $0-40
	EXTREME(VMAXPD, VCMPPD, 8)

TEXT ·minimumF32(SB), NOSPLIT, $0-40
	EXTREME(VMINPS, VCMPPS, 4)

TEXT ·minimumF64(SB), NOSPLIT, $0-40
	EXTREME(VMINPD, VCMPPD, 8)

// The last vector ends with the run, and so may overlap the one before.
TEXT ·fill(SB), NOSPLIT, $0-24
	MOVQ         dst+0(FP), DI
	MOVQ         bytes+8(FP), CX
	VPBROADCASTQ pattern+16(FP), Y0
	LEAQ         -32(DI)(CX*1), CX

next:
	VMOVDQU Y0, (DI)
	ADDQ    $32, DI
	CMPQ    DI, CX
	JCS     next
	VMOVDQU Y0, (CX)
	VZEROUPPER
	RET
