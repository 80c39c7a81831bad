package elementwise

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/fault"
)

func activationBackwardCPU(activation string, out cpu.Array, in []cpu.Array) error {
	return fault.New(fault.Internal, "has no CPU code")
}

func siluMulBackwardCPU(gateGrad, upGrad cpu.Array, in []cpu.Array) error {
	return fault.New(fault.Internal, "has no CPU code")
}
