package device

import "gokern/gokern/internal/driver"

// mostSliced is the most SMs of a GPU that may be too small for a portable cluster, as a MIG slice can be.
const mostSliced = 64

// Partition returns the properties of the part of the GPU on which a stream's kernels run, with the largest cluster that the
// driver says fits there. It belongs outside [GPU.Do].
func (g *GPU) Partition(stream driver.Stream) (*driver.Properties, error) {
	if g.Ordinal == detached+g.Arch {
		return &g.Properties, nil
	}
	context, err := g.Context()
	if err != nil || g.Simulated {
		return &g.Properties, err
	}
	green := context.Green(stream)
	if green == 0 && g.SMs > mostSliced {
		return &g.Properties, nil
	}
	ask := func() (*driver.Properties, error) {
		probe, err := g.Kernel(delay)
		if err != nil {
			return nil, err
		}
		found, err := context.Partition(green, g.Properties, probe)
		return &found, err
	}
	if green == 0 {
		return g.whole.get(ask)
	}
	return ask() // a green context's handle may come back as another's
}
