// The loop of every routine. CX holds the number of elements, and AX the index of the step's first.

#define BEGIN(lanes) \
	XORL AX, AX; \
	ANDQ $-(lanes), CX; \
	JZ   done; \
	PCALIGN $32; \
next:

// FINISH closes the loop and returns the number of elements done.
#define FINISH(lanes, result) \
	ADDQ $(lanes), AX; \
	CMPQ AX, CX; \
	JLT  next; \
done: \
	VZEROUPPER; \
	MOVQ CX, result; \
	RET

// PACK_BYTES narrows the eight 32-bit lanes of Y0, each below 256, into the low half of X0.
#define PACK_BYTES \
	VEXTRACTI128 $1, Y0, X1; \
	VPACKUSDW    X1, X0, X0; \
	VPACKUSWB    X0, X0, X0
