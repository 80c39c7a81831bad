package run

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"gokern/gokern/internal/cublas"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/plan"
)

// Prepared is a cached plan, and its kernels once they have been loaded.
type Prepared struct {
	*plan.Plan
	op        *ops.Op                           // whose address is in the key, and so must not be used again meanwhile
	functions atomic.Pointer[[]driver.Function] // by step
	clustered bool

	work     float64 // see [workOf]
	wasShort atomic.Bool
}

// generation is how many plans are kept for certain. At most twice as many are.
const generation = 2048

// cache keeps two generations of plans. One that is used again moves to the young one, and the old one is
// dropped whenever the young one fills, so a hit needs no bookkeeping.
var cache struct {
	sync.RWMutex
	young, old map[string]*Prepared
}

// Prepare returns the call's plan. Only one with clusters can fail on a part of the GPU, so no other pays for asking
// which part the stream has.
func (c *Call) Prepare() (*Prepared, error) {
	if c.Op.Mutated() != 0 {
		c.findAliases()
	}
	p, err := c.cached()
	if err != nil || !p.clustered {
		return p, err
	}
	whole := c.GPU
	if c.GPU, err = c.Device.Partition(c.Stream); err != nil || c.GPU == whole {
		return p, err
	}
	return c.cached()
}

func hasClusters(step plan.Step) bool { return step.Launch != nil && step.Launch.Cluster > 1 }

func (c *Call) cached() (*Prepared, error) {
	key := c.fingerprint()
	cache.RLock()
	p, young := cache.young[key]
	if !young {
		p = cache.old[key]
	}
	cache.RUnlock()
	if young {
		return p, nil
	}
	if p == nil {
		made, err := c.plan()
		if err != nil {
			return nil, err
		}
		p = &Prepared{Plan: made, op: c.Op, work: workOf(c.Request, made)}
		p.clustered = slices.ContainsFunc(made.Steps, hasClusters)
	}
	cache.Lock()
	defer cache.Unlock()
	if cache.young == nil || len(cache.young) >= generation {
		cache.young, cache.old = map[string]*Prepared{}, cache.young
	}
	cache.young[strings.Clone(key)] = p
	return p, nil
}

// plan starts cuBLAS only for a call whose default would use it.
func (c *Call) plan() (*plan.Plan, error) {
	r := c.owned()
	if cublas.Offered(c.Device) {
		hopeful, gpu := r, *r.GPU
		hopeful.GPU, gpu.CuBLAS = &gpu, true
		if p, err := plan.Make(hopeful); err != nil || !defaultsToCuBLAS(p) || cublas.Settle(c.Device, c.Stream) {
			return p, err
		}
	}
	return plan.Make(r)
}

// defaultsToCuBLAS reports whether a plan has a product by cuBLAS that its caller did not ask for.
func defaultsToCuBLAS(p *plan.Plan) bool {
	return slices.ContainsFunc(p.Steps, func(step plan.Step) bool {
		return (step.Gemm != nil && step.Gemm.ByDefault) || (step.Staging != nil && defaultsToCuBLAS(step.Staging.First))
	})
}

// ClearPlans empties the cache.
func ClearPlans() {
	cache.Lock()
	defer cache.Unlock()
	cache.young, cache.old = nil, nil
}

// owned returns the request with nothing borrowed.
func (c *Call) owned() plan.Request {
	r := c.Request
	r.Variant, r.Args, r.Out = strings.Clone(r.Variant), slices.Clone(r.Args), slices.Clone(r.Out)
	for i, arg := range r.Args {
		r.Args[i].Layout, r.Args[i].Text = arg.Clone(), strings.Clone(arg.Text)
	}
	for i, out := range r.Out {
		r.Out[i].Layout = out.Clone()
	}
	return r
}
