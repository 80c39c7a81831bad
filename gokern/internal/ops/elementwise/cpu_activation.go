package elementwise

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
)

var (
	cpuGelu     = cpu.Kernels{Float32: geluRuns[float32], Float64: geluRuns[float64]}
	cpuGeluTanh = cpu.Kernels{Float32: geluTanhRuns[float32], Float64: geluTanhRuns[float64]}
	cpuSiluMul  = cpu.Kernels{Float32: siluMulRuns[float32], Float64: siluMulRuns[float64]}
)

// geluCPU is [addCPU] for the GELU of in[0]. Like all activations it needs a floating-point out.
func geluCPU(out cpu.Array, in []cpu.Array) error { return cpuGelu.Map(out, in[:1]) }

// geluTanhCPU is [geluCPU] with the tanh approximation.
func geluTanhCPU(out cpu.Array, in []cpu.Array) error { return cpuGeluTanh.Map(out, in[:1]) }

// biasGeluCPU is [geluCPU] of in[0] + in[1], which is not rounded to out's type.
func biasGeluCPU(out cpu.Array, in []cpu.Array) error { return cpuGelu.Map(out, in) }

// biasGeluTanhCPU is [biasGeluCPU] with the tanh approximation.
func biasGeluTanhCPU(out cpu.Array, in []cpu.Array) error { return cpuGeluTanh.Map(out, in) }

// siluMulCPU is [addCPU] for in[0] * sigmoid(in[0]) * in[1].
func siluMulCPU(out cpu.Array, in []cpu.Array) error { return cpuSiluMul.Map(out, in) }

func geluRuns[T vec.Float](dst []T, in cpu.Runs[T]) { vec.Gelu(dst, in[0], in[1]) }

func geluTanhRuns[T vec.Float](dst []T, in cpu.Runs[T]) { vec.GeluTanh(dst, in[0], in[1]) }

func siluMulRuns[T vec.Float](dst []T, in cpu.Runs[T]) { vec.SiluMul(dst, in[0], in[1]) }
