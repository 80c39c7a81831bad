package fft

import (
	"math/cmplx"
	"testing"
	"unsafe"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

func TestAThousandLengthsLeaveTheCacheBounded(t *testing.T) {
	transform := func(n int64) {
		one, result := complex(1, 0), make([]complex128, n)
		x := ops.View{Layout: tensor.Dense(tensor.Complex128, tensor.Shape{1}, nil)}
		out := ops.View{Layout: tensor.Dense(x.Type, tensor.Shape{n}, nil), Buffer: 1}
		task := FFT.CPU([]ops.Arg{x.AsArg(), {Kind: ops.Int, Int: n}, {Kind: ops.Int}, {}}, []ops.View{out})
		if err := task(ops.Memory{Buffers: []ops.Pointer{unsafe.Pointer(&one), unsafe.Pointer(&result[0])}}); err != nil || !(cmplx.Abs(result[n-1]-1) < 1e-13) {
			t.Fatalf("an impulse of length %d gives %v, %v", n, result[n-1], err)
		}
	}
	for n := range int64(1000) {
		transform(n + 1)
	}
	if len(workers.idle) != mostWorkers {
		t.Errorf("%d workers are kept", len(workers.idle))
	}
	transform(1 << 20)
	transform(7 << 17) // the two together are over the bound
	if len(workers.idle) != 1 || workers.bytes != 80*7<<17 {
		t.Errorf("%d workers of %d bytes are kept", len(workers.idle), workers.bytes)
	}
}
