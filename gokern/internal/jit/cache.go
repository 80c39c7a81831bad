package jit

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// Cache is the folder of compiled kernels; the empty string means none. An entry is a SHA-256 of its key
// and contents, then the contents. It appears by a rename, so processes may share the folder. A damaged
// entry is a miss, and a folder that cannot be written only costs time.
type Cache string

func (c Cache) path(key string) string { return filepath.Join(string(c), key+".bin") }

// remember returns the entry of a key, which it first creates if there is none.
func (c Cache) remember(key string, create func() ([]byte, error)) ([]byte, error) {
	if contents, ok := c.get(key); ok {
		return contents, nil
	}
	contents, err := create()
	if err == nil {
		c.put(key, contents)
	}
	return contents, err
}

func (c Cache) get(key string) ([]byte, bool) {
	if c == "" {
		return nil, false
	}
	entry, err := os.ReadFile(c.path(key))
	if err != nil || len(entry) <= sha256.Size {
		return nil, false
	}
	contents := entry[sha256.Size:]
	return contents, bytes.Equal(entry[:sha256.Size], checksum(key, contents))
}

func (c Cache) put(key string, contents []byte) {
	if c != "" {
		_ = writeWhole(c.path(key), append(checksum(key, contents), contents...)) // it is compiled again next time
	}
}

// writeWhole writes a file so that a reader sees all of it or none.
func writeWhole(path string, contents []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), "*.tmp")
	if err != nil {
		return err
	}
	_, err = file.Write(contents)
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		_ = os.Remove(file.Name()) // nothing reads a leftover
	}
	return err
}

func checksum(key string, contents []byte) []byte {
	sum := sha256.Sum256(append([]byte(key), contents...))
	return sum[:]
}

// digest hashes a list of strings so that different lists never run together.
func digest(parts []string) string {
	var joined []byte
	for _, part := range parts {
		joined = fmt.Appendf(joined, "%d:%s", len(part), part)
	}
	sum := sha256.Sum256(joined)
	return hex.EncodeToString(sum[:])
}
