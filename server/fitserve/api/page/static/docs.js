// Swagger UI, on this server's description.

import { key } from "./server.js";

const description = await (await fetch(document.querySelector("[rel=service-desc]").href)).json();
// Behind a proxy, only the browser knows the server's address.
const servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];

const reference = SwaggerUIBundle({
  spec: { ...description, servers },
  dom_id: "#reference",
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null,
  onComplete: () => key() && reference.preauthorizeApiKey("key", key()),
});
