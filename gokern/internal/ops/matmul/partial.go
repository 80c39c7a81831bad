package matmul

import "gokern/gokern/internal/ops"

// Partial is a step of a product that is summed over several: Out = A Bᵀ + Sums, all matrices. Out, and Sums if it is
// present, may have the type that the operands are summed in, and may be the same memory.
type Partial struct {
	Name            string
	Out, A, B, Sums ops.View
}

func (p Partial) job() job {
	return newJob(p.Name, call{a: p.A.AsArg(), b: p.B.AsArg(), residual: p.Sums.AsArg(), transposed: true}, p.Out, false)
}

// Plan adds its launches.
func (p Partial) Plan(b *ops.Builder) error { return p.job().plan(b, ops.Default) }

// OnCPU carries it out on the host.
func (p Partial) OnCPU(m ops.Memory) error { return p.job().onCPU(m) }
