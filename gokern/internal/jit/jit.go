// Package jit compiles kernels with NVRTC and keeps the cubins on disk.
package jit

import (
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"gokern/gokern/internal/fault"
	"gokern/kernels"
)

// Source is a translation unit with one kernel.
type Source struct {
	Name string // the kernel's symbol
	Text string
}

// Instantiate returns the source that makes a kernel of a design: a struct in the given header, as
// GK_KERNEL in kernels/common/kernel.cuh describes. paramBytes is checked against its Params.
func Instantiate(name, header, prelude, design string, paramBytes int) Source {
	return Source{name, fmt.Sprintf("#include %q\n%s\nusing namespace gk;\nGK_KERNEL(%s, %d, %s)\n",
		header, prelude, name, paramBytes, design)}
}

// Compiler builds cubins for one architecture.
type Compiler struct {
	NVRTC *NVRTC
	Arch  int
	Cache Cache
}

// Choose returns the first of the candidates that the driver can run and that knows arch.
// Its error is of the kind NoDevice and names the cure.
func Choose(candidates []string, driverVersion, arch int) (*NVRTC, error) {
	var reasons []string
	for _, path := range candidates {
		n, err := OpenNVRTC(path)
		switch {
		case err != nil:
			reasons = append(reasons, err.Error())
		case n.Version/1000 > driverVersion/1000:
			reasons = append(reasons, fmt.Sprintf("%v is newer than the driver, which supports CUDA %d",
				n, driverVersion/1000))
		case n.Version < 12000 || !slices.Contains(n.Archs, arch):
			reasons = append(reasons, fmt.Sprintf("%v is too old for gokern or for sm_%d", n, arch))
		default:
			return n, nil
		}
	}
	if reasons == nil {
		reasons = []string{"NVRTC was not found"}
	}
	extra, wheel := "cu13", "nvidia-cuda-nvrtc"
	if driverVersion < 13000 {
		extra, wheel = "cu12", "nvidia-cuda-nvrtc-cu12"
	}
	return nil, fault.New(fault.NoDevice, "kernels cannot be compiled: %s; install gokern's %s extra "+
		"(pip install --upgrade %s)", strings.Join(reasons, "; "), extra, wheel)
}

// Options returns the compiler's flags.
func (c *Compiler) Options() []string {
	target := fmt.Sprintf("--gpu-architecture=sm_%d", c.Arch)
	if c.Arch == 90 {
		target += "a" // Hopper's own instructions, such as wgmma
	}
	options := []string{target, "--std=c++17", "--device-as-default-execution-space"}
	if c.NVRTC.Version >= 12040 {
		options = append(options, "--minimal") // leaves out textures and the device runtime: compiles sooner
	}
	if c.NVRTC.Version >= 12090 {
		options = append(options, "--no-cache") // NVRTC's own, which would duplicate ours
	}
	return options
}

// Cubin returns the compiled source, from the cache if it is there.
func (c *Compiler) Cubin(source Source) ([]byte, error) {
	options := c.Options()
	key := digest(append([]string{c.NVRTC.identity, builtinHeaders().digest, source.Name, source.Text}, options...))
	if cubin, ok := c.Cache.get(key); ok {
		return cubin, nil
	}
	cubin, _, err := c.NVRTC.Compile(source, options)
	if err == nil {
		c.Cache.put(key, cubin)
	}
	return cubin, err
}

type headerSet struct {
	names, texts []string
	digest       string
}

var builtinHeaders = sync.OnceValue(func() (h headerSet) {
	// Reading an embedded file system cannot fail.
	_ = fs.WalkDir(kernels.Files, ".", func(name string, entry fs.DirEntry, _ error) error {
		if !entry.IsDir() {
			text, _ := kernels.Files.ReadFile(name)
			h.names, h.texts = append(h.names, name), append(h.texts, string(text))
		}
		return nil
	})
	h.digest = digest(slices.Concat(h.names, h.texts))
	return h
})
