document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
// By default it would send the spec's address to a validator on the internet.
SwaggerUIBundle({ url: new URL("../openapi.json", document.currentScript.src).href, dom_id: "#swagger-ui", validatorUrl: null, deepLinking: true });
