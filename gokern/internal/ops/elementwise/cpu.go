package elementwise

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
)

var (
	cpuAdd = cpu.Kernels{
		Uint8: addRuns[uint8], Int32: addRuns[int32], Int64: addRuns[int64],
		Float32: addRuns[float32], Float64: addRuns[float64],
	}
	cpuMul = cpu.Kernels{
		Uint8: mulRuns[uint8], Int32: mulRuns[int32], Int64: mulRuns[int64],
		Float32: mulRuns[float32], Float64: mulRuns[float64],
	}
	cpuSaxpy = cpu.Kernels{Float32: saxpyRuns[float32], Float64: saxpyRuns[float64]}
)

// addCPU sets out to in[0] + in[1], with the broadcasting and conversions of [cpu.Map].
func addCPU(out cpu.Array, in []cpu.Array) error { return cpuAdd.Map(out, in) }

// mulCPU is [addCPU] for in[0] * in[1].
func mulCPU(out cpu.Array, in []cpu.Array) error { return cpuMul.Map(out, in) }

// saxpyCPU is [addCPU] for the fused in[0]*in[1] + in[2]. out has a floating-point type.
func saxpyCPU(out cpu.Array, in []cpu.Array) error { return cpuSaxpy.Map(out, in) }

func addRuns[T vec.Number](dst []T, in cpu.Runs[T]) { vec.Add(dst, in[0], in[1]) }

func mulRuns[T vec.Number](dst []T, in cpu.Runs[T]) { vec.Mul(dst, in[0], in[1]) }

func saxpyRuns[T vec.Float](dst []T, in cpu.Runs[T]) { vec.FMA(dst, in[0], in[1], in[2]) }
